{ttl: {failed: 7d}, maxPerOwner: 2, archive: {}}
