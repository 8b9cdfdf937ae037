//! Regions, grants and one-sided operations.

pub(crate) mod pages;
