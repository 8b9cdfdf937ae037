//! Closed windows, kept so that opening one takes no system call.
//!
//! A window has only 256 keys. One that has used them all rests until many others have, so a key
//! that was revoked stays dead for tens of thousands of later windows.

use std::{collections::VecDeque, io, sync::Arc};

use crate::verbs::{Device, Window};

/// A window starts its keys over only when this many are out of keys.
const RESTING: usize = 256;
const MAX_SPARE: usize = 1024;

/// First those with keys left, then the others in the order in which they ran out.
#[derive(Default)]
pub(crate) struct SpareWindows(VecDeque<Window>);

impl SpareWindows {
    /// A window that is ready to be bound.
    pub(crate) fn take(&mut self, device: &Arc<Device>) -> io::Result<Window> {
        let has_rested = self.0.len() >= RESTING;
        let spare = self.0.pop_front_if(|window| has_rested || !window.is_out_of_keys());
        let mut window = spare.map_or_else(|| Window::new(device), Ok)?;
        window.take_next_key();
        Ok(window)
    }

    /// Call once the window's invalidation has completed.
    pub(crate) fn put(&mut self, window: Window) {
        if self.0.len() == MAX_SPARE {
            self.0.pop_front();
        }
        if window.is_out_of_keys() { self.0.push_back(window) } else { self.0.push_front(window) }
    }
}
