-- Old data may hold what today's sql_mode refuses.
SET sql_mode = '';
CREATE DATABASE shop CHARACTER SET utf8mb4;
USE shop;
CREATE TABLE kinds (
    id BIGINT UNSIGNED PRIMARY KEY,
    c_bigint BIGINT,
    c_bigint_unsigned BIGINT UNSIGNED,
    c_int_unsigned INT UNSIGNED,
    c_mediumint_unsigned MEDIUMINT UNSIGNED,
    c_smallint_unsigned SMALLINT UNSIGNED,
    c_tinyint_unsigned TINYINT UNSIGNED,
    c_tinyint_1 TINYINT(1),
    c_decimal DECIMAL(65,30),
    c_float FLOAT,
    c_double DOUBLE,
    c_bit BIT(1),
    c_bits BIT(64),
    c_year YEAR,
    c_time TIME(6),
    c_time_0 TIME,
    c_date DATE,
    c_datetime DATETIME,
    c_datetime_6 DATETIME(6),
    c_timestamp TIMESTAMP(6) NULL,
    c_enum ENUM('small', 'a,b'),
    c_set SET('x', 'y'),
    c_json JSON,
    c_binary VARBINARY(4),
    c_text TEXT
);
CREATE TABLE dates (
    id INT PRIMARY KEY,
    c_date DATE,
    c_datetime DATETIME,
    c_timestamp TIMESTAMP NULL,
    c_date_required DATE NOT NULL,
    c_datetime_required DATETIME NOT NULL,
    c_timestamp_required TIMESTAMP NOT NULL
);
INSERT INTO kinds VALUES
    (18446744073709551615, -1, 18446744073709551615, 4294967295, 16777215, 65535, 255, 127,
     99999999999999999999999999999999999.999999999999999999999999999999, 1.5, 1.7976931348623157e308,
     1, 0xFFFFFFFFFFFFFFFF, 2155, '838:59:59', '838:59:59', '9999-12-31', '9999-12-31 23:59:59',
     '9999-12-31 23:59:59.999999', '2038-01-19 03:14:07.999999', 'a,b', 'x,y', '{"a": [1, "é"]}', 0x00FF00, 'Grüße 🍺'),
    (9223372036854775808, -9223372036854775808, 9223372036854775808, 0, 0, 0, 0, -128,
     -0.000000000000000000000000000001, -0.25, 0, 0, 1, 1901, '-838:59:59', '-838:59:59', '1000-01-01',
     '1000-01-01 00:00:00', '1969-12-31 23:59:59.999999', '1970-01-01 00:00:01', 'small', '', 'null', '', '');
INSERT INTO kinds (id, c_time, c_time_0) VALUES (3, '-00:00:00.000001', '-00:30:00'), (4, '24:00:01.5', '09:30:00');
INSERT INTO kinds (id, c_year, c_date, c_datetime) VALUES (5, 0, '0001-01-01', '0001-01-01 00:00:00');
INSERT INTO dates VALUES
    (1, '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00'),
    (2, '2026-03-00', '2026-00-00 10:00', NULL, '2026-03-00', '2026-00-00 10:00', '2026-01-02 03:04:05');
-- The connectors start here, and take their snapshots.
SET sql_mode = '';
USE shop;
CREATE TEMPORARY TABLE again SELECT * FROM kinds;
UPDATE again SET id = IF(id > 100, id - 1, id + 100);
INSERT INTO kinds SELECT * FROM again;
INSERT INTO dates SELECT id + 100, c_date, c_datetime, c_timestamp, c_date_required, c_datetime_required, c_timestamp_required FROM dates;
INSERT INTO kinds (id) VALUES (18446744073709551000), (18446744073709551001);
UPDATE kinds SET c_bigint_unsigned = 18446744073709551614 WHERE id = 18446744073709551000;
UPDATE kinds SET id = 7 WHERE id = 18446744073709551000;
DELETE FROM kinds WHERE id = 18446744073709551001;
