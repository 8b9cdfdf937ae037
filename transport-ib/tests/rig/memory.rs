//! Registered pages for tests, and the one-sided work on them.
#![allow(unsafe_code)]

use std::{ops::Range, ptr, sync::Arc};

use verbline_core::transport::*;

pub fn adapter_of(info: &LinkInfo) -> Arc<dyn Adapter> {
    let Reach::Adapter(adapter) = &info.reach else { panic!("{info:?}") };
    adapter.clone()
}

pub fn span(local: usize, remote: usize, len: usize) -> Span {
    Span { local, remote: remote as u64, len }
}

pub struct Memory {
    pub pages: Arc<Pages>,
    pub registration: Arc<dyn Registration>,
}

impl Memory {
    /// Full of bytes that differ with the seed.
    pub fn new(adapter: &dyn Adapter, len: usize, seed: u64) -> Self {
        Self::try_new(adapter, len, seed).unwrap()
    }

    pub fn try_new(adapter: &dyn Adapter, len: usize, seed: u64) -> Result<Self, Fault> {
        let pages = Arc::new(Pages::allocate(len).unwrap());
        let memory = Self { registration: adapter.register(pages.clone())?, pages };
        // SAFETY: nothing else uses the new pages.
        fastrand::Rng::with_seed(seed).fill(unsafe { &mut *memory.all() });
        Ok(memory)
    }

    pub fn all(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.pages.start().as_ptr(), self.pages.size())
    }

    /// Call while no transfer is under way.
    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the pages are live, and nothing writes them.
        unsafe { (&*self.all())[range].to_vec() }
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.bytes(offset..offset + 8).try_into().unwrap())
    }

    /// Whether the transport holds nothing of it.
    pub fn is_returned(&self) -> bool {
        Arc::strong_count(&self.registration) == 1
    }

    pub fn view(&self, range: Range<usize>, rights: Rights) -> View {
        View { memory: self.registration.clone(), range, rights }
    }

    pub fn read(&self, window: WindowKey, spans: &[Span]) -> Work {
        Work::Read { window, local: self.registration.clone(), spans: spans.into() }
    }

    pub fn write(&self, window: WindowKey, spans: &[Span]) -> Work {
        Work::Write { window, local: self.registration.clone(), spans: spans.into() }
    }
}
