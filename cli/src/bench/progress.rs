//! A progress bar that the measuring thread never draws.

use std::{
    io::{self, IsTerminal},
    panic,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};

const STEPS: u64 = 1000;
/// Rare, because with two cores each redraw takes one from the benchmark.
const REDRAW: Duration = Duration::from_millis(125);

#[derive(Clone, Default)]
pub struct Progress(Arc<AtomicU64>);

impl Progress {
    pub fn set(&self, fraction: f64) {
        self.0.store((fraction * STEPS as f64) as u64, Relaxed);
    }
}

/// Runs `work` on a new thread, which it may pin, and draws its progress on a terminal from this one.
pub fn show_while<T: Send>(label: &'static str, work: impl FnOnce(Progress) -> T + Send) -> T {
    let progress = Progress::default();
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let _running = running;
            work(progress.clone())
        });
        if io::stderr().is_terminal() {
            let style = ProgressStyle::with_template("{msg} {bar:40} {percent:>3}%");
            let bar = ProgressBar::new(STEPS).with_style(style.expect("the template is valid"));
            bar.set_message(label);
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                bar.set_position(progress.0.load(Relaxed));
            }
            bar.finish_and_clear();
        }
        worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
