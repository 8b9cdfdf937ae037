//! The shared-memory transport of verbline.
