//! The real `Rdma` transport on the model, driven through its seam on a virtual clock.

mod cluster;
mod links;
mod seeded;
