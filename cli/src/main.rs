//! The verbline program.

fn main() {}
