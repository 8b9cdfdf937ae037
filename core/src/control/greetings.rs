//! Takes open links through the handshake and binds them to sessions.

use std::time::Instant;

use super::{
    Control, LinkEvent,
    handshake::{Handshake, Join, Welcome, refusal},
};
use crate::{
    Error, ErrorKind,
    key::random_bytes,
    session::Link,
    transport::{LinkInfo, Purpose, Ticket},
};

/// A link that is open and not admitted.
pub(super) struct Greeting {
    ticket: Ticket,
    info: LinkInfo,
    handshake: Handshake,
    expecting: Expecting,
}

enum Expecting {
    Hello,
    Join,
    Welcome(Join),
}

enum Step {
    Wait,
    Bound,
}

impl Control {
    pub(super) fn handle_link_event(&mut self, engine: usize, link: Link, event: LinkEvent) {
        let (greeting, step) = match event {
            LinkEvent::Opened(ticket, info) => {
                let (handshake, expecting) = (Handshake::Open, Expecting::Hello);
                let mut greeting = Greeting { ticket, info, handshake, expecting };
                let step = self.begin_greeting(link, &mut greeting);
                (greeting, step)
            }
            LinkEvent::Packet(bytes) => {
                let Some(mut greeting) = self.greetings.remove(&(engine, link)) else { return };
                let step = self.continue_greeting(link, &mut greeting, &bytes);
                (greeting, step)
            }
            LinkEvent::Closed(fault) => {
                let Some(greeting) = self.greetings.remove(&(engine, link)) else { return };
                (greeting, Err(Error::from(fault).context("the handshake was cut short")))
            }
        };
        match (step, &greeting.ticket.purpose) {
            (Ok(Step::Wait), _) => _ = self.greetings.insert((engine, link), greeting),
            (Ok(Step::Bound), Purpose::Dial(dial)) => self.dial_succeeded(*dial, &greeting.info),
            (Ok(Step::Bound), Purpose::Accept(_)) => {
                tracing::debug!(peer = greeting.info.peer, path = greeting.info.path, "admitted");
            }
            (Err(error), _) => self.dismiss(link, &greeting, error),
        }
    }

    fn begin_greeting(&mut self, link: Link, greeting: &mut Greeting) -> Result<Step, Error> {
        let dialled = matches!(greeting.ticket.purpose, Purpose::Dial(_));
        greeting.handshake = Handshake::new(self.settings.key.as_ref(), dialled)?;
        if dialled {
            let hello = greeting.handshake.write_hello()?;
            self.engines[greeting.ticket.lane].update(|state| state.greet(link, hello));
        }
        Ok(Step::Wait)
    }

    fn continue_greeting(
        &mut self,
        link: Link,
        Greeting { ticket, info, handshake, expecting }: &mut Greeting,
        bytes: &[u8],
    ) -> Result<Step, Error> {
        let engine = &self.engines[ticket.lane];
        match (&*expecting, &ticket.purpose) {
            (Expecting::Hello, Purpose::Accept(_)) => {
                handshake.read_hello(bytes)?;
                let hello = handshake.write_hello()?;
                engine.update(|state| state.greet(link, hello));
                *expecting = Expecting::Join;
                Ok(Step::Wait)
            }
            (Expecting::Hello, Purpose::Dial(dial)) => {
                handshake.read_hello(bytes)?;
                let peer = self.dialled_peer(*dial)?;
                let join = engine.update(|state| state.join(peer))?;
                let sealed = handshake.seal(&join)?;
                engine.update(|state| state.greet(link, sealed));
                *expecting = Expecting::Welcome(join);
                Ok(Step::Wait)
            }
            (Expecting::Welcome(join), Purpose::Dial(dial)) => {
                let (welcome, peer) =
                    (handshake.open::<Welcome>(bytes)?, self.dialled_peer(*dial)?);
                engine.update(|state| state.bind_to_server(peer, (link, info), join, &welcome))?;
                Ok(Step::Bound)
            }
            (Expecting::Join | Expecting::Welcome(_), _) => {
                let (join, new_id) = (handshake.open(bytes)?, u128::from_le_bytes(random_bytes()?));
                // One hold of the lock: once bound, the link is the engine's to close.
                engine.update(|state| {
                    let welcome = state.bind_to_client((link, info), &join, new_id)?;
                    state.greet(link, handshake.seal(&welcome).expect("a welcome fits its packet"));
                    Ok(Step::Bound)
                })
            }
        }
    }

    fn dismiss(&mut self, link: Link, greeting: &Greeting, error: Error) {
        let engine = &self.engines[greeting.ticket.lane];
        let is_verdict = matches!(error.kind(), ErrorKind::Refused | ErrorKind::Protocol);
        match greeting.ticket.purpose {
            Purpose::Dial(dial) => {
                engine.update(|state| state.dismiss(link, Vec::new()));
                self.dial_failed(dial, error, is_verdict);
            }
            Purpose::Accept(_) => {
                // A client that was merely slow should try again, so it hears no refusal.
                let last = if is_verdict { refusal(&error) } else { Vec::new() };
                engine.update(|state| state.dismiss(link, last));
                tracing::warn!(peer = greeting.info.peer, %error, "did not admit a peer");
            }
        }
    }

    /// Dismisses the links whose handshake has run out of time.
    pub(super) fn expire_greetings(&mut self, now: Instant) {
        let late = self.greetings.extract_if(.., |_, greeting| greeting.ticket.deadline <= now);
        for ((_, link), greeting) in late.collect::<Vec<_>>() {
            let message = "the peer did not finish the handshake in time; is it stopped?";
            self.dismiss(link, &greeting, Error::new(ErrorKind::Unreachable, message));
        }
    }
}
