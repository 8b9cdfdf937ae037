//! Runs the `verbline` program as a user does, over shared memory.

mod admission;
mod lifetime;
mod memory;
mod reports;
mod rig;
mod usage;
