//! The real `Rdma` transport on the model, driven through its seam on a virtual clock.

mod cluster;
mod foreign_requests;
mod links;
#[path = "../../../tests/rig/memory.rs"]
mod memory;
mod one_sided;
mod seeded;
