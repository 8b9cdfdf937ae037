//! Measures how a node copes with many peers. `scale PART...` runs only the parts that are named.

mod connections;
mod flood;
mod heap;
mod idle;
mod site;

use std::{env, process::ExitCode};

use crate::site::Medium;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PARTS: [&str; 5] = ["connections", "idle-model", "idle-shm", "flood", "soft-roce"];

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome<ExitCode> {
    let named: Vec<String> = env::args().skip(1).collect();
    if let Some(unknown) = named.iter().find(|name| !PARTS.contains(&name.as_str())) {
        return Err(format!("there is no part called {unknown}; the parts are {PARTS:?}").into());
    }
    let mut all_met = true;
    for part in
        PARTS.into_iter().filter(|part| named.is_empty() || named.iter().any(|it| it == part))
    {
        println!("{part}");
        all_met &= match part {
            "connections" => connections::on_model().await?,
            "idle-model" => idle::compare(Medium::Model, 10_000).await?,
            "idle-shm" => idle::compare(Medium::SharedMemory, 1000).await?,
            "flood" => flood::report().await?,
            _ if env::var_os("VERBLINE_LAB").is_some() => connections::on_soft_roce().await?,
            _ => {
                println!("  skipped: it runs only under lab/vm");
                named.is_empty()
            }
        };
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints whether a target is met, and returns that.
fn verdict(is_met: bool, target: impl std::fmt::Display) -> bool {
    println!("  {}: {target}", if is_met { "met" } else { "MISSED" });
    is_met
}
