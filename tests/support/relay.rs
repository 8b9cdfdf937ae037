//! Carries one TCP connection, and can read and change what crosses it.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

pub struct Relay {
    pub address: String,
    /// Towards the server, and towards the client.
    ways: [Arc<Way>; 2],
}

#[derive(Default)]
struct Way {
    seen: Mutex<Vec<u8>>,
    spoils: AtomicBool,
}

impl Relay {
    /// Listens on `ip`, in front of the server at a `tcp://` address.
    pub fn start(ip: &str, server: &str) -> Self {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        let (server, ways) = (server.replace("tcp://", ""), <[Arc<Way>; 2]>::default());
        let [up, down] = ways.clone();
        thread::spawn(move || {
            let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(server));
            let server = server.unwrap();
            drop(listener);
            thread::scope(|scope| {
                scope.spawn(|| up.carry(&client, &server));
                down.carry(&server, &client);
            });
        });
        Self { address, ways }
    }

    /// Whether these bytes have crossed towards the server, and towards the client.
    pub fn saw(&self, bytes: &[u8]) -> [bool; 2] {
        let has = |seen: &[u8]| seen.windows(bytes.len()).any(|window| window == bytes);
        self.ways.each_ref().map(|way| has(&way.seen.lock().unwrap()))
    }

    /// Flips a bit at the end of the next bytes towards the server.
    pub fn flip_a_bit(&self) {
        self.ways[0].spoils.store(true, SeqCst);
    }
}

impl Way {
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let mut buffer = [0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            buffer[len - 1] ^= u8::from(self.spoils.swap(false, SeqCst));
            self.seen.lock().unwrap().extend(&buffer[..len]);
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        _ = to.shutdown(Shutdown::Write);
    }
}
