{{ config(
    materialized="incremental",
    incremental_strategy="delete+insert",
    unique_key="id",
    order_by="id",
    post_hook="DELETE FROM {{ this }} WHERE id NOT IN (SELECT id FROM {{ source('brew', 'customers') }})"
) }}

SELECT id, email, status = 'active' AS is_active, _synced_at
FROM {{ source("brew", "customers") }}
{% if is_incremental() %}
-- A row is stamped as its insert begins, so it may show up after a later one.
WHERE _synced_at > (SELECT max(_synced_at) FROM {{ this }}) - INTERVAL {{ var("look_back_seconds", 600) }} SECOND
{% endif %}
