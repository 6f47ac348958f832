"""Questions to a broker that answers too late."""

import subprocess
import sys

# In a process of its own, which librdkafka would abort.
LATE_ANSWER = """
import os, signal, sys, time
from pipeline.config.settings import KafkaSettings
from pipeline.errors import Unavailable
from pipeline.kafka import cluster

brokers, broker = sys.argv[1], int(sys.argv[2])
asking, warming = (cluster.Cluster(KafkaSettings(brokers=brokers, group=name)) for name in ("late", "warm"))
warming.members()
asking.admin.list_topics(timeout=30)
cluster.TIMEOUT = 0.5
os.kill(broker, signal.SIGSTOP)
try:
    asking.members()
except Unavailable as trouble:
    print(trouble)
finally:
    os.kill(broker, signal.SIGCONT)
time.sleep(1)
cluster.TIMEOUT = 30
print(asking.members())
"""


def test_a_coordinator_that_is_found_after_the_wait_has_ended_does_no_harm(kafka):
    command = [sys.executable, "-c", LATE_ANSWER, kafka.brokers, str(kafka.pid)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("does not answer (TIMED_OUT).\n0\n")
