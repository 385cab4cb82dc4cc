//! Shard format, import, sample order and the streaming loader.
