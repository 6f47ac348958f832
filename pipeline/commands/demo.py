import signal
import sys

import click


@click.command("demo")
@click.option(
    "--seconds",
    type=click.IntRange(min=0),
    metavar="N",
    help="Send changes for N seconds, compare ClickHouse with the source, and stop.",
)
@click.option("--config", metavar="FILE", expose_value=False, help="Not read: the demo writes its own.")
def command(seconds: int | None) -> None:
    """See it work, on embedded servers.

    Starts ClickHouse, a Kafka broker and the real worker, feeds them simulated Debezium events, and shows
    source rows beside what an analyst gets. It needs the extra `demo`, and leaves nothing behind.

    \b
    Examples:
      brew-cdc demo                 until Ctrl-C
      brew-cdc demo --seconds 10    exits 1 if the copy then differs from the source
    """
    from rich.console import Console

    from pipeline.demo.show import run_demo

    for request_to_end in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request_to_end, signal.default_int_handler)
    console = Console(highlight=False, soft_wrap=not sys.stdout.isatty())
    try:
        sys.exit(0 if run_demo(seconds, console) else 1)
    except KeyboardInterrupt:
        console.print("Stopped. The servers and their data are gone.")
