"""A worker owns one engine and its link to the broker. A supervisor starts one machine's workers."""
