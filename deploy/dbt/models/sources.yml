version: 2

sources:
  - name: brew
    schema: "{{ env_var('BREW_DATABASE', 'brew') }}"
    tables:
      - name: customers
        config:
          freshness:
            warn_after: {count: 2, period: minute}
            error_after: {count: 15, period: minute}
          # Not max(_synced_at), by which a table that nobody writes to would look stale.
          loaded_at_query: >
            SELECT ifNull(maxIf(current_as_of, trusted), toDateTime64(0, 6, 'UTC'))
            FROM {{ this.schema }}.freshness WHERE `table` = '{{ this.identifier }}'
