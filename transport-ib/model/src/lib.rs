//! A strict model of an InfiniBand adapter and fabric, for tests.
