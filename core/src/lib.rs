//! The engine, sessions and transport seam of verbline.

pub mod transport;
