# Debezium's image with Confluent's Avro converter, which it does not ship.
FROM confluentinc/cp-kafka-connect:7.9.0 AS converter
RUN mkdir /tmp/plugins \
 && confluent-hub install --no-prompt --component-dir /tmp/plugins --worker-configs /dev/null \
    confluentinc/kafka-connect-avro-converter:8.0.0

FROM quay.io/debezium/connect:3.6.3.Final
COPY --from=converter --chown=kafka:kafka \
     /tmp/plugins/confluentinc-kafka-connect-avro-converter/lib /kafka/connect/avro-converter
