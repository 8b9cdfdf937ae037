//! Two verbs users and the connections between them, on any `Api`.
#![allow(unsafe_code, dead_code, reason = "it wraps a C library, for several test programs")]

mod id;
mod node;
mod qp;
mod window;

use std::{
    ffi::c_int,
    io,
    net::{IpAddr, Ipv4Addr},
    rc::Rc,
    time::{Duration, Instant},
};

pub use id::Id;
pub use node::{MEMORY, Node};
pub use qp::{Qp, Terms, Wr};
use verbline_ib_model::{Config, Fabric, Host, Process};
use verbline_ib_sys::*;
pub use window::{Mw, REMOTE};

/// The addresses of the two ends of the lab's first rail.
pub const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1));
pub const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 2));

#[derive(Clone)]
pub enum Clock {
    Real,
    Virtual(Rc<Fabric>),
}

impl Clock {
    pub fn now(&self) -> Instant {
        match self {
            Self::Real => Instant::now(),
            Self::Virtual(fabric) => fabric.now(),
        }
    }

    #[track_caller]
    pub fn wait<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        let give_up = Instant::now() + Duration::from_secs(20);
        loop {
            if let Some(value) = ready() {
                return value;
            }
            assert!(Instant::now() < give_up, "waited too long");
            match self {
                Self::Real => std::thread::yield_now(),
                Self::Virtual(fabric) => {
                    fabric.advance_to(fabric.next_event().expect("nothing more will happen"));
                }
            }
        }
    }

    /// Lets the packets that are on their way arrive, where the test drives the clock.
    pub fn settle(&self) {
        if let Self::Virtual(fabric) = self {
            fabric.advance(Duration::from_millis(1));
        }
    }
}

/// The result of a call that returns -1 and sets `errno`.
pub fn errno_of(returned: c_int) -> Result<(), c_int> {
    match returned {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error().raw_os_error().unwrap()),
        other => panic!("the call returned {other}"),
    }
}

/// The result of a call that returns the error number.
pub fn status_of(returned: c_int) -> Result<(), c_int> {
    if returned == 0 { Ok(()) } else { Err(returned) }
}

/// The result of a call that returns null and sets `errno`.
pub fn made<T>(object: *mut T) -> Result<*mut T, c_int> {
    errno_of(-c_int::from(object.is_null())).map(|()| object)
}

pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub struct Pair {
    pub client: Node,
    pub server: Node,
}

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct End {
    pub id: Id,
    pub qp: Qp,
}

impl Pair {
    /// Returns the client's id, with its route to a new listener resolved, and that listener.
    pub fn route(&self) -> (Id, Id) {
        let listener = self.server.listen(SERVER);
        (self.client.route_to(listener.local()), listener)
    }

    /// Takes a connection as far as the client's `CONNECT_RESPONSE`, with its QP ready to send.
    pub fn negotiate(&self, id: Id, terms: Terms) -> (End, End) {
        let client = End { id, qp: self.client.qp(terms) };
        client.qp.prepare(client.id, IBV_QPS_INIT, terms);
        client.id.connect(terms.param(client.qp), &[]).unwrap();
        let id = self.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
        let server = End { id, qp: self.server.qp(terms) };
        for state in IBV_QPS_INIT..=terms.accept_in {
            server.qp.prepare(server.id, state, terms);
        }
        server.id.accept(terms.param(server.qp), &[]).unwrap();
        self.client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
        client.qp.prepare(client.id, IBV_QPS_RTR, terms);
        client.qp.prepare(client.id, IBV_QPS_RTS, terms);
        (client, server)
    }

    pub fn establish(&self, id: Id, terms: Terms) -> (End, End) {
        let (client, server) = self.negotiate(id, terms);
        client.id.establish().unwrap();
        self.server.expect(RDMA_CM_EVENT_ESTABLISHED);
        (client, server)
    }

    /// Returns the client's end and the server's.
    pub fn connect(&self, terms: Terms) -> (End, End) {
        self.establish(self.route().0, terms)
    }

    /// Sends four bytes to a fresh receive, and polls both completions.
    pub fn exchange(&self, client: End) {
        self.server.receive(1, 0..64).unwrap();
        client.qp.post(&[Wr::send(2, self.client.fill(0, b"ping"))]).unwrap();
        assert_eq!(self.server.completion(), (1, IBV_WC_SUCCESS));
        assert_eq!(self.client.completion(), (2, IBV_WC_SUCCESS));
        assert_eq!(self.server.bytes(0..4), b"ping");
    }
}

/// A [`Pair`] on the model. The fields drop in order, so the fabric judges the nodes' teardown.
pub struct Modelled {
    pub pair: Pair,
    pub client_process: Process,
    pub server_process: Process,
    pub client_host: Host,
    pub server_host: Host,
    pub fabric: Rc<Fabric>,
}

impl Modelled {
    pub fn simulated(seed: u64, config: Config) -> Self {
        let fabric = Rc::new(Fabric::simulated(seed, config));
        Self::new(fabric.clone(), Clock::Virtual(fabric))
    }

    pub fn immediate(config: Config) -> Self {
        Self::new(Rc::new(Fabric::immediate(config)), Clock::Real)
    }

    fn new(fabric: Rc<Fabric>, clock: Clock) -> Self {
        let (client_host, server_host) = (fabric.add_host(CLIENT), fabric.add_host(SERVER));
        let (client_process, server_process) = (client_host.spawn(), server_host.spawn());
        let pair = Pair {
            client: Node::new(client_process.api(), CLIENT, clock.clone()),
            server: Node::new(server_process.api(), SERVER, clock),
        };
        Self { pair, client_process, server_process, client_host, server_host, fabric }
    }
}

impl std::ops::Deref for Modelled {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pair
    }
}
