//! A node whose packets are spoiled on their way into a real transport.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
    time::Instant,
};

use verbline_core::{
    Node, Settings,
    transport::{
        Address, Close, Doorbell, Events, Fault, Host, Lane, LinkId, Target, Ticket, Transport,
        View, WindowId, WindowKey, Work,
    },
};

use super::rig::{Rig, Side};

#[derive(Clone, Copy)]
pub enum Mode {
    Honest,
    /// Every byte of every packet becomes this one.
    Garbage(u8),
    /// No packet leaves.
    Mute,
    /// Nothing is read.
    Deaf,
}

pub struct Tamperer {
    pub node: Node,
    mode: Arc<Mutex<Mode>>,
}

impl Tamperer {
    pub fn start(rig: &Rig, side: Side, mode: Mode) -> Self {
        let mode = Arc::new(Mutex::new(mode));
        let transport = Tampered { inner: rig.transport(side), mode: mode.clone() };
        Self { node: Node::start(Settings::default(), vec![Box::new(transport)]).unwrap(), mode }
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock().unwrap() = mode;
    }
}

pub fn parse(address: &str) -> Address {
    match address.split_once("://").unwrap() {
        ("shm", name) => Address { scheme: "shm", target: Target::Name(name.into()) },
        ("tcp", socket) => {
            Address { scheme: "tcp", target: Target::Socket(socket.parse().unwrap()) }
        }
        (_, socket) => Address { scheme: "rdma", target: Target::Socket(socket.parse().unwrap()) },
    }
}

struct Tampered {
    inner: Box<dyn Transport>,
    mode: Arc<Mutex<Mode>>,
}

impl Transport for Tampered {
    fn scheme(&self) -> &'static str {
        self.inner.scheme()
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let (inner, mode) = (self.inner.add_lane()?, self.mode.clone());
        Ok(Box::new(TamperedLane { inner, mode, decoy: Vec::new(), reserved: false }))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        self.inner.listen(target)
    }

    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host) {
        self.inner.dial(target, hint, ticket, host);
    }

    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        self.inner.poll(now, host)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.inner.fd()
    }
}

struct TamperedLane {
    inner: Box<dyn Lane>,
    mode: Arc<Mutex<Mode>>,
    /// Takes the packet that is not sent.
    decoy: Vec<u8>,
    reserved: bool,
}

impl TamperedLane {
    fn listens(&self) -> bool {
        !matches!(*self.mode.lock().unwrap(), Mode::Deaf)
    }
}

impl Lane for TamperedLane {
    fn reserve(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]> {
        let mode = *self.mode.lock().unwrap();
        self.reserved = !matches!(mode, Mode::Mute);
        match mode {
            Mode::Honest | Mode::Deaf => return self.inner.reserve(link, len),
            Mode::Garbage(byte) => self.inner.reserve(link, len)?.fill(byte),
            Mode::Mute => {}
        }
        self.decoy.resize(len, 0);
        Some(&mut self.decoy)
    }

    fn commit(&mut self, link: LinkId, doorbell: Doorbell) {
        if self.reserved {
            self.inner.commit(link, doorbell);
        }
    }

    fn poll(&mut self, events: &mut dyn Events) {
        if self.listens() {
            self.inner.poll(events);
        }
    }

    fn flush(&mut self) {
        self.inner.flush();
    }

    fn arm(&mut self) -> bool {
        self.inner.arm()
    }

    fn maintain(&mut self, now: Instant, events: &mut dyn Events) {
        if self.listens() {
            self.inner.maintain(now, events);
        }
    }

    fn close(&mut self, link: LinkId, how: Close) {
        self.inner.close(link, how);
    }

    fn send_file(&mut self, link: LinkId, name: u64, file: BorrowedFd<'_>) -> bool {
        self.inner.send_file(link, name, file)
    }

    fn take_file(&mut self, link: LinkId, name: u64) -> Option<OwnedFd> {
        self.inner.take_file(link, name)
    }

    fn open_window(&mut self, link: LinkId, view: View) -> Option<(WindowId, WindowKey)> {
        self.inner.open_window(link, view)
    }

    fn close_window(&mut self, window: WindowId, token: u64) {
        self.inner.close_window(window, token);
    }

    fn submit(&mut self, link: LinkId, token: u64, work: Work) {
        self.inner.submit(link, token, work);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.inner.fd()
    }
}
