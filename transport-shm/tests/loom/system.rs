//! Stands in for `src/system.rs`, with a tiny ring and with memory and sockets that loom can see.

use std::{
    cell::{Cell, RefCell},
    ops::{Deref, Range},
    os::fd::{BorrowedFd, OwnedFd},
    rc::Rc,
    sync::atomic::Ordering::{self, Acquire, Relaxed, Release},
};

pub(crate) use loom::sync::atomic::fence;
use loom::{
    cell::UnsafeCell,
    sync::atomic::AtomicU32,
    thread::{self, Thread},
};
use verbline_core::transport::{Fault, LinkId};

pub(crate) const RING_LINES: u32 = 4;
pub(crate) const PACKET_LINES: usize = 3;
const LINE: usize = 64;
const WORD: usize = size_of::<u32>();

#[derive(Default)]
pub(crate) struct Word(AtomicU32);

impl Word {
    /// Loom leaves a plain store unordered with another thread's swap of the value before it, which
    /// the memory model forbids, and so loses requests to be woken. It does order two swaps.
    pub(crate) fn store(&self, value: u32, ordering: Ordering) {
        self.0.swap(value, ordering);
    }
}

impl Deref for Word {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}

/// A line's first word is a flag, a header or payload, and the rest is only ever payload.
struct Line {
    word: Word,
    payload: UnsafeCell<()>,
}

/// Clones map the same memory.
#[derive(Clone)]
pub(crate) struct Mapping<const LEN: usize> {
    bytes: Rc<[Cell<u8>]>,
    lines: Rc<[Line]>,
}

// SAFETY: loom runs its threads in turn on one real thread.
unsafe impl<const LEN: usize> Send for Mapping<LEN> {}

impl<const LEN: usize> Mapping<LEN> {
    pub(crate) fn new() -> Self {
        let line = |_| Line { word: Word::default(), payload: UnsafeCell::new(()) };
        Self { bytes: vec![Cell::new(0); LEN].into(), lines: (0..LEN / LINE).map(line).collect() }
    }

    pub(crate) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        self.bytes[offset..][..len].as_ptr().cast_mut().cast()
    }

    pub(crate) fn word(&self, offset: usize) -> &Word {
        assert!(offset.is_multiple_of(LINE));
        &self.lines[offset / LINE].word
    }

    /// Tells loom that `packet` was just filled, and so also the words that it covers.
    pub(crate) fn note_write(&self, packet: &[u8]) {
        self.lines[self.lines_of(packet)].iter().for_each(|line| line.payload.with_mut(|_| {}));
        self.words_of(packet).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Tells loom that `packet` is being read, and checks that no header has landed in it.
    pub(crate) fn note_read(&self, packet: &[u8]) {
        self.lines[self.lines_of(packet)].iter().for_each(|line| line.payload.with(|_| {}));
        // SAFETY: loom panics if a store races with this.
        self.words_of(packet)
            .for_each(|(word, value)| assert_eq!(unsafe { word.unsync_load() }, value));
    }

    fn lines_of(&self, packet: &[u8]) -> Range<usize> {
        let start = packet.as_ptr().addr() - self.bytes.as_ptr().addr();
        start / LINE..(start + packet.len()).div_ceil(LINE)
    }

    fn words_of(&self, packet: &[u8]) -> impl Iterator<Item = (&Word, u32)> {
        let later_lines = self.lines[self.lines_of(packet)].iter().skip(1);
        let contents = packet.get(LINE - WORD..).unwrap_or_default().chunks(LINE);
        later_lines.zip(contents).map(|(line, content)| {
            (&line.word, u32::from_ne_bytes(*content.first_chunk().expect("whole words")))
        })
    }
}

/// The bytes that wait in one end of a socket.
#[derive(Default)]
struct Buffer {
    bytes: AtomicU32,
    sleeper: Cell<Option<Thread>>,
}

#[derive(Clone)]
pub(crate) struct Socket {
    own: Rc<Buffer>,
    peers: Rc<Buffer>,
}

// SAFETY: as for `Mapping`.
unsafe impl Send for Socket {}

impl Socket {
    pub(crate) fn pair() -> [Self; 2] {
        let [a, b] = [Rc::<Buffer>::default(), Rc::default()];
        [Self { own: a.clone(), peers: b.clone() }, Self { own: b, peers: a }]
    }

    pub(crate) fn send_byte(&self) {
        self.peers.bytes.fetch_add(1, Release);
        self.peers.sleeper.take().inspect(Thread::unpark);
    }

    pub(crate) fn take_message(&mut self) -> bool {
        self.own.bytes.fetch_sub(1, Acquire) > 0
    }

    pub(crate) fn send_file(&self, _: u64, _: BorrowedFd<'_>) -> bool {
        unreachable!("no case passes a file");
    }

    pub(crate) fn take_file(&mut self, _: u64) -> Option<OwnedFd> {
        unreachable!("no case passes a file");
    }

    pub(crate) fn shut_down(&self) {
        unreachable!("no case closes its link");
    }

    /// If no byte ever comes, loom reports a deadlock.
    pub(crate) fn sleep(&self) {
        // Unlike a load, this sees the latest count, as the kernel would.
        if self.own.bytes.fetch_add(0, Acquire) == 0 {
            self.own.sleeper.set(Some(thread::current()));
            thread::park();
        }
    }
}

/// A lane here has one link.
pub(crate) struct Sockets(RefCell<Option<(Socket, LinkId)>>);

impl Sockets {
    pub(crate) fn new() -> Result<Self, Fault> {
        Ok(Self(RefCell::default()))
    }

    pub(crate) fn watch(&self, socket: &Socket, id: LinkId) -> Result<(), Fault> {
        self.0.replace(Some((socket.clone(), id)));
        Ok(())
    }

    pub(crate) fn unwatch(&self, _: &Socket) {
        self.0.take();
    }

    pub(crate) fn visit_readable(&self, visit: impl FnMut(LinkId)) -> bool {
        let watched = self.0.borrow().clone().into_iter();
        watched
            .filter(|(socket, _)| socket.own.bytes.load(Acquire) > 0)
            .map(|(_, id)| id)
            .for_each(visit);
        false
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        unreachable!("an engine here sleeps in `Socket::sleep`");
    }
}
