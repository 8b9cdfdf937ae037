//! Typed calls for verbline.
