//! Shapes of derived and hand-written serde types, through the public interface.

/// Derives both of serde's traits for each item.
macro_rules! serde {
    ($($item:item)*) => {$(
        #[derive(serde::Serialize, serde::Deserialize)]
        $item
    )*};
}

mod changes;
mod refusals;
mod size;
mod tags;
mod validation;

use serde::{Serialize, de::DeserializeOwned};
use verbline_schema::shape;

#[track_caller]
fn text<T: Serialize + DeserializeOwned>() -> String {
    shape::<T>().unwrap().to_string()
}

#[track_caller]
fn print<T: Serialize + DeserializeOwned>() -> u64 {
    shape::<T>().unwrap().fingerprint()
}

#[track_caller]
fn assert_refused<T: Serialize + DeserializeOwned>(words: &[&str]) {
    let why = shape::<T>().unwrap_err().to_string();
    assert!(words.iter().all(|words| why.contains(words)), "{why}");
}

#[track_caller]
fn assert_distinct(prints: &[u64]) {
    for (index, print) in prints.iter().enumerate() {
        assert_eq!(prints.iter().position(|other| other == print), Some(index));
    }
}
