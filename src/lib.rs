//! Typed RPC over RDMA verbs and shared memory.
