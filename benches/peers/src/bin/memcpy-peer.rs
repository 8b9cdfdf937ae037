//! Copies between two buffers: the floor for a transfer over shared memory.

use std::hint::black_box;

use anyhow::Result;
use clap::Parser;
use verbline_peers::measure;

const PAGE: usize = 4096;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    size: usize,
    #[arg(long)]
    seconds: f64,
}

fn main() -> Result<()> {
    let Options { size, seconds } = Options::parse();
    // Not zero, or every page of the source would be the same one.
    let (mut source, mut target) = (vec![7; size + PAGE], vec![1; size + PAGE]);
    let (source, target) = (from_a_page(&mut source, size), from_a_page(&mut target, size));
    measure(seconds, |_| {
        black_box(&mut *target).copy_from_slice(black_box(&*source));
        Ok(())
    })
}

/// Aligned as a region is.
fn from_a_page(buffer: &mut [u8], size: usize) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(PAGE);
    &mut buffer[start..][..size]
}
