# yaml-language-server: $schema=../../docs/policy.schema.json
# Spot nodes: clear what shutdowns and evictions leave behind, and set no TTL on anything else.
ttl:
  disrupted: 1h
maxPerOwner:
  disrupted: 3
