//! When a node's threads do not run.

use std::{ops::Range, time::Duration};

use crate::{
    clock::{Time, millis},
    faults::{Episode, Fault},
};

const QUOTA_PERIOD: Duration = millis(100);
const QUOTA: Duration = millis(10);

/// One of a node's threads, or several that are all needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thread {
    Control,
    Driver(usize),
    EveryDriver,
    User,
}

/// Sorted by their start. Each names the one driver that it holds up, or else stops the process.
#[derive(Clone, Debug)]
pub(crate) struct Pauses(Vec<(Range<Time>, Option<usize>)>);

impl Pauses {
    pub(crate) fn of(node: usize, episodes: &[Episode]) -> Self {
        let mut pauses = Vec::new();
        for Episode { fault, during, .. } in episodes.iter().filter(|it| it.node == node) {
            match fault {
                Fault::Stopped => pauses.push((during.clone(), None)),
                Fault::DriverStalled { engine } => pauses.push((during.clone(), Some(*engine))),
                Fault::Throttled => {
                    // Every throttle shares one period, so that two still leave the quota.
                    let first = (during.start.as_nanos() / QUOTA_PERIOD.as_nanos()) as u32;
                    let periods = (first..).map(|period| QUOTA_PERIOD * period);
                    for start in periods.take_while(|start| *start < during.end) {
                        let from = during.start.max(start + QUOTA);
                        pauses.push((from..from.max(start + QUOTA_PERIOD), None));
                    }
                }
                _ => {}
            }
        }
        pauses.sort_by_key(|(during, _)| during.start);
        Self(pauses)
    }

    /// When `thread` has been free to run for `duration`, counting from `time`.
    pub(crate) fn after_running(
        &self,
        thread: Thread,
        mut time: Time,
        mut duration: Duration,
    ) -> Time {
        for (during, driver) in &self.0 {
            if time + duration < during.start {
                break;
            }
            let is_held = driver.is_none_or(|engine| {
                thread == Thread::EveryDriver || thread == Thread::Driver(engine)
            });
            if is_held && time < during.end {
                duration -= during.start.saturating_sub(time);
                time = during.end;
            }
        }
        time + duration
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_in_which_a_thread_may_run_counts() {
        let episode =
            |fault, from, to| Episode { node: 0, fault, during: millis(from)..millis(to) };
        let stall = episode(Fault::DriverStalled { engine: 1 }, 0, 205);
        let pauses = Pauses::of(0, &[episode(Fault::Throttled, 100, 400), stall]);
        let after = |thread, duration| pauses.after_running(thread, millis(95), millis(duration));
        assert_eq!(after(Thread::Control, 0), millis(95));
        assert_eq!(after(Thread::Driver(0), 20), millis(205));
        assert_eq!(after(Thread::Driver(1), 0), millis(205));
        assert_eq!(after(Thread::EveryDriver, 20), millis(405));
    }
}
