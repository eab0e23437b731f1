"""One tuning per key, and one timing per device, among threads and among processes."""
