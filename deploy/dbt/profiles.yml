brew:
  target: default
  outputs:
    default:
      type: clickhouse
      host: "{{ env_var('CLICKHOUSE_HOST', 'localhost') }}"
      port: "{{ env_var('CLICKHOUSE_PORT', '8123') | int }}"
      user: "{{ env_var('CLICKHOUSE_USER', 'default') }}"
      password: "{{ env_var('DBT_ENV_SECRET_CLICKHOUSE', '') }}"
      schema: "{{ env_var('MARTS_DATABASE', 'marts') }}"  # not brew-cdc's own database
      use_lw_deletes: true
