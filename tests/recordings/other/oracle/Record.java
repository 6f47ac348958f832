import io.debezium.config.CommonConnectorConfig;
import io.debezium.config.Configuration;
import io.debezium.connector.oracle.*;
import io.debezium.connector.oracle.logminer.LogMinerChangeRecordEmitter;
import io.debezium.connector.oracle.logminer.parser.LogMinerDmlParser;
import io.debezium.data.Envelope.Operation;
import io.debezium.pipeline.txmetadata.TransactionContext;
import io.debezium.relational.*;
import io.debezium.util.Clock;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.sql.SQLException;
import java.time.Instant;
import java.util.*;
import oracle.sql.CharacterSet;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.header.ConnectHeaders;
import org.apache.kafka.connect.json.JsonConverter;

/**
 * Prints the records that Debezium makes of redo.txt, with no Oracle server. The parsers, the value converters and
 * the emitter are Debezium's. Only holding a transaction until its commit, and the tombstones, are imitated.
 *
 * Arguments: redo.txt, and whether the JSON has schemas.
 */
public class Record {
    static final Instant START = Instant.parse("2026-01-01T00:00:00Z");
    static final JsonConverter WITH_KEY = new JsonConverter(), WITH_VALUE = new JsonConverter(), BARE = new JsonConverter();

    public static void main(String[] arguments) throws Exception {
        WITH_KEY.configure(Map.of("schemas.enable", arguments[1], "replace.null.with.default", "false"), true);
        WITH_VALUE.configure(Map.of("schemas.enable", arguments[1], "replace.null.with.default", "false"), false);
        BARE.configure(Map.of("schemas.enable", "false"), true);
        var settings = Configuration.create().with("topic.prefix", "ora").with("database.dbname", "ORCL")
            .with("schema.history.internal", "io.debezium.relational.history.MemorySchemaHistory").build();
        var config = new OracleConnectorConfig(settings);
        var nowhere = new OracleConnection(config.getJdbcConfig(), any -> { throw new SQLException("no server"); }, false) {
            public CharacterSet getDatabaseCharacterSet() { return CharacterSet.make(CharacterSet.AL32UTF8_CHARSET); }
            public CharacterSet getNationalCharacterSet() { return CharacterSet.make(CharacterSet.AL16UTF16_CHARSET); }
        };
        var converters = new OracleValueConverters(config, nowhere);
        var schema = new OracleDatabaseSchema(config, converters, new OracleDefaultValueConverter(converters, nowhere),
            config.schemaNameAdjuster(), config.getTopicNamingStrategy(CommonConnectorConfig.TOPIC_NAMING_STRATEGY),
            io.debezium.connector.oracle.StreamingAdapter.TableNameCaseSensitivity.SENSITIVE, false,
            new CustomConverterRegistry(List.of()), new OracleTaskContext(settings, config));
        schema.getDdlParser().setCurrentDatabase("ORCL");
        schema.getDdlParser().setCurrentSchema("SHOP");
        var offset = OracleOffsetContext.create().logicalName(config).scn(Scn.valueOf(1)).commitScn(CommitScn.empty())
            .transactionContext(new TransactionContext()).build();

        var open = new HashMap<String, List<String[]>>();
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            String[] entry = line.split(" ", 3);
            if (line.startsWith("--")) continue;
            if (line.startsWith("CREATE")) {
                schema.getDdlParser().parse(line, schema.getTables());
                for (TableId id : List.copyOf(schema.getTables().tableIds())) schema.refresh(schema.getTables().forTable(id));
            } else if (entry[2].equals("rollback")) {
                open.remove(entry[1]);
            } else if (!entry[2].equals("commit")) {
                open.computeIfAbsent(entry[1], transaction -> new ArrayList<>()).add(entry);
            } else for (String[] change : open.remove(entry[1])) {
                var id = new TableId("ORCL", "SHOP", change[2].split("\"")[3]);
                var moment = START.plusSeconds(Long.parseLong(change[0]));
                var row = new LogMinerDmlParser(config).parse(change[2], schema.tableFor(id));
                offset.setEventScn(Scn.valueOf(change[0]));
                offset.setEventCommitScn(Scn.valueOf(entry[0]));
                offset.setTransactionId(change[1]);
                offset.tableEvent(id, moment);
                Clock clock = moment::toEpochMilli;
                new LogMinerChangeRecordEmitter(config, new OraclePartition("ora", "ORCL"), offset, row.getEventType(),
                    row.getOldValues(), row.getNewValues(), schema.tableFor(id), schema, clock)
                    .emitChangeRecords(schema.schemaFor(id), (partition, table, operation, key, value, at, headers) -> {
                        print("ora.SHOP." + id.table(), (Struct) key, value, headers);
                        if (operation == Operation.DELETE) print("ora.SHOP." + id.table(), (Struct) key, null, headers);
                    });
            }
        }
    }

    static void print(String topic, Struct key, Struct value, ConnectHeaders headers) {
        var named = new LinkedHashMap<String, String>();
        if (headers != null) headers.forEach(header -> named.put(header.key(), text(BARE, header.schema(), header.value())));
        var record = new ObjectMapper().createObjectNode().put("topic", topic)
            .put("key", text(WITH_KEY, key.schema(), key))
            .put("value", value == null ? null : text(WITH_VALUE, value.schema(), value));
        System.out.println(record.set("headers", new ObjectMapper().valueToTree(named)).toString());
    }

    static String text(JsonConverter converter, Schema schema, Object value) {
        return new String(converter.fromConnectData("", schema, value), StandardCharsets.UTF_8);
    }
}
