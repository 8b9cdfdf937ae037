//! What a serde type looks like in postcard's encoding, found by running its own serde code.
//!
//! `explore` feeds samples to `Deserialize` and notes what it asks for in a `graph` with a node for
//! each type. `check` hands the values so built to `Serialize`, and compares. `shape` then reduces
//! the graph to what matters on the wire.
#![forbid(unsafe_code)]

mod check;
mod display;
mod error;
mod explore;
mod graph;
mod leaf;
mod read;
mod samples;
mod shape;
mod tracer;
mod versioned;
mod write;

use serde::{Serialize, de::DeserializeOwned};

use crate::tracer::Tracer;
pub use crate::{error::Underivable, shape::Shape, versioned::Versioned};

/// Derives the shape of `T`. This runs `T`'s serde code on sample values, so keep the result.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Quote {
///     symbol: String,
///     sizes: Vec<u32>,
/// }
///
/// let shape = verbline_schema::shape::<Quote>().unwrap();
/// assert_eq!(shape.to_string(), "{symbol: str, sizes: [u32]}");
/// ```
pub fn shape<T: Serialize + DeserializeOwned>() -> Result<Shape, Underivable> {
    let mut tracer = Tracer::default();
    tracer.node_of::<T>(None);
    derive(tracer, |reader| T::deserialize(reader).map(|value| write::record(&value)))
}

fn derive(mut tracer: Tracer, round_trip: check::RoundTrip) -> Result<Shape, Underivable> {
    explore::explore(&mut tracer)?;
    check::check(&mut tracer, round_trip)?;
    error::require_tags(&tracer.graph)?;
    Ok(Shape::of(&tracer.graph))
}
