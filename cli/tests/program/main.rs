//! Runs the `verbline` program as a user does, over shared memory.

mod admission;
mod lifetime;
mod reports;
mod rig;
mod usage;
