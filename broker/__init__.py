"""The broker: what runs next, and where. `server` is its loop, and `core` is everything else put together."""
