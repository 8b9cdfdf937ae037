//! Takes open links through the handshake and binds them to sessions.

use std::time::{Duration, Instant};

use super::{
    Control, LinkEvent,
    handshake::{Handshake, refusal},
    messages::{Answer, Join, MOST_ADVERTISED, Wish},
};
use crate::{
    Error, ErrorKind,
    engine::{Binding, Engine, LinkFacts},
    error::peer_text,
    key::random_bytes,
    session::Link,
    transport::{Exposure, LinkInfo, LinkKeys, Purpose, Ticket},
};

/// A link that is open and not admitted.
pub(super) struct Greeting {
    engine: usize,
    link: Link,
    ticket: Ticket,
    info: LinkInfo,
    handshake: Handshake,
    expecting: Expecting,
}

enum Expecting {
    Hello,
    Join,
    Answer(Box<Join>),
}

enum Step {
    Wait,
    Done,
}

impl Control {
    pub(super) fn handle_link_event(&mut self, engine: usize, link: Link, event: LinkEvent) {
        let (greeting, step) = match event {
            LinkEvent::Opened(ticket, info) => {
                let (handshake, expecting) = (Handshake::default(), Expecting::Hello);
                let mut greeting = Greeting { engine, link, ticket, info, handshake, expecting };
                let step = self.begin_greeting(&mut greeting);
                (greeting, step)
            }
            LinkEvent::Packet(bytes) => {
                let Some(mut greeting) = self.greetings.remove(&(engine, link)) else { return };
                let step = self.continue_greeting(&mut greeting, &bytes);
                (greeting, step)
            }
            LinkEvent::Closed(fault) => {
                let Some(greeting) = self.greetings.remove(&(engine, link)) else { return };
                let error = Error::from(fault).context(greeting.stage());
                (greeting, Err(error))
            }
        };
        match step {
            Ok(Step::Wait) => _ = self.greetings.insert((engine, link), greeting),
            Ok(Step::Done) => {}
            Err(error) => self.dismiss(&greeting, error),
        }
    }

    fn begin_greeting(&mut self, greeting: &mut Greeting) -> Result<Step, Error> {
        if greeting.info.exposure == Exposure::Fabric && self.settings.require_encryption {
            let why = "RDMA cannot be encrypted, and require_encryption is set";
            return Err(Error::new(ErrorKind::Refused, why));
        }
        if let Purpose::Dial(_) = greeting.ticket.purpose {
            let hello = greeting.handshake.begin(&self.settings.keys)?;
            self.send(greeting, hello);
        }
        Ok(Step::Wait)
    }

    fn continue_greeting(&mut self, greeting: &mut Greeting, bytes: &[u8]) -> Result<Step, Error> {
        match (&greeting.expecting, &greeting.ticket.purpose) {
            (Expecting::Hello, Purpose::Accept(_)) => {
                let hello = greeting.handshake.answer(&self.settings.keys, bytes)?;
                self.send(greeting, hello);
                greeting.expecting = Expecting::Join;
                Ok(Step::Wait)
            }
            (Expecting::Hello, &Purpose::Dial(dial)) => {
                greeting.handshake.conclude(bytes)?;
                let join = self.make_join(dial, greeting)?;
                let sealed = greeting.handshake.seal(&join, greeting.info.probe)?;
                self.send(greeting, sealed);
                greeting.expecting = Expecting::Answer(Box::new(join));
                Ok(Step::Wait)
            }
            (Expecting::Answer(join), &Purpose::Dial(dial)) => {
                let answer = greeting.handshake.open(bytes)?;
                self.take_answer(dial, greeting, join, answer).map(|()| Step::Done)
            }
            (Expecting::Join | Expecting::Answer(_), _) => {
                let join = greeting.handshake.open(bytes)?;
                self.answer_join(greeting, &join).map(|()| Step::Done)
            }
        }
    }

    fn make_join(&self, dial: u64, greeting: &Greeting) -> Result<Join, Error> {
        let dialler = self.dialler(dial)?;
        let can_encrypt = greeting.can_encrypt();
        Ok(Join {
            seat: self.engine(greeting).update(|state| state.join(dialler.peer))?,
            class: self.class_of(greeting).to_string(),
            wish: dialler.wish(&self.settings, greeting.info.exposure),
            node: dialler.expected_node(),
            secret: can_encrypt.then(random_bytes).transpose()?,
            wants_encryption: can_encrypt && self.wants_encryption(greeting),
        })
    }

    fn answer_join(&mut self, greeting: &mut Greeting, join: &Join) -> Result<(), Error> {
        let refused = |why: String| Err(Error::new(ErrorKind::Refused, why));
        greeting.handshake.check_key(&self.settings.keys)?;
        if join.node.is_some_and(|node| node != self.id) {
            return refused("another node answers at that address".into());
        }
        if *join.class != **self.class_of(greeting) {
            let name = peer_text(join.class.as_bytes());
            return refused(format!("the server has no traffic class `{name:.64}`"));
        }
        let (link, probe) = (greeting.link, greeting.info.probe);
        if join.wish != Wish::ThisLink {
            let addresses = self.advertised();
            if join.wish == Wish::FabricOnly || !addresses.is_empty() {
                let answer = Answer::Elsewhere { node: self.id, addresses };
                let answer = greeting.handshake.seal(&answer, probe)?;
                self.engine(greeting).update(|state| state.dismiss(link, answer));
                // Otherwise every second turn would go to an enquiry, and never to a session.
                self.accepted = self.accepted.saturating_sub(1);
                return Ok(());
            }
        }
        let encrypts =
            greeting.can_encrypt() && (join.wants_encryption || self.wants_encryption(greeting));
        let keys = match (encrypts, join.secret) {
            (false, _) => None,
            (true, Some(receive)) => Some(LinkKeys { send: random_bytes()?, receive }),
            (true, None) => return Err(Error::garbage("it offered no key for the link")),
        };
        let facts = self.facts(greeting, encrypts, join.seat.terms.call_timeout, String::new());
        let new_id = u128::from_le_bytes(random_bytes()?);
        let Greeting { engine, info, handshake, .. } = greeting;
        // One hold of the lock: once bound, the link is the engine's to close.
        self.engines[*engine].update(|state| {
            let welcome =
                state.bind_to_client(Binding { link, info, facts }, &join.seat, new_id)?;
            let answer = Answer::Welcome(welcome, keys.as_ref().map(|keys| keys.send));
            state.greet(link, handshake.seal(&answer, probe).expect("a welcome fits its packet"));
            keys.inspect(|keys| state.encrypt(link, keys));
            Ok::<_, Error>(())
        })?;
        tracing::debug!(
            peer = info.peer,
            path = info.path,
            key = handshake.key_name().as_deref(),
            "admitted"
        );
        Ok(())
    }

    fn take_answer(
        &mut self,
        dial: u64,
        greeting: &Greeting,
        join: &Join,
        answer: Answer,
    ) -> Result<(), Error> {
        let Greeting { link, ref info, .. } = *greeting;
        let (welcome, secret) = match answer {
            Answer::Welcome(welcome, secret) if join.wish != Wish::FabricOnly => (welcome, secret),
            Answer::Elsewhere { node, mut addresses } if join.wish != Wish::ThisLink => {
                self.engine(greeting).update(|state| state.dismiss(link, Vec::new()));
                addresses.truncate(MOST_ADVERTISED);
                self.redirect(dial, node, addresses);
                return Ok(());
            }
            _ => return Err(Error::garbage("its answer does not fit the request")),
        };
        let keys = join.secret.zip(secret).map(|(send, receive)| LinkKeys { send, receive });
        if keys.is_some() != secret.is_some() || join.wants_encryption && keys.is_none() {
            return Err(Error::garbage("it did not agree on encryption"));
        }
        let dialler = self.dialler(dial)?;
        let facts =
            self.facts(greeting, keys.is_some(), welcome.terms.call_timeout, dialler.reason());
        self.engine(greeting).update(|state| {
            state.bind_to_server(
                dialler.peer,
                Binding { link, info, facts },
                &join.seat,
                &welcome,
            )?;
            keys.inspect(|keys| state.encrypt(link, keys));
            Ok::<_, Error>(())
        })?;
        self.dial_succeeded(dial, info);
        Ok(())
    }

    fn facts(
        &self,
        greeting: &Greeting,
        encrypted: bool,
        call_timeout: Duration,
        reason: String,
    ) -> LinkFacts {
        let (_, transport) = self.layout.split_in_engine(greeting.link.lane);
        LinkFacts {
            scheme: self.transports[transport].scheme(),
            address: greeting.info.peer.as_str().into(),
            path: greeting.info.path.as_str().into(),
            reason: reason.into(),
            class: self.class_of(greeting).clone(),
            service_level: greeting.info.service_level,
            encrypted,
            key_name: greeting.handshake.key_name(),
            call_timeout,
        }
    }

    fn wants_encryption(&self, greeting: &Greeting) -> bool {
        greeting.info.exposure == Exposure::Network || self.settings.require_encryption
    }

    fn class_of(&self, greeting: &Greeting) -> &std::sync::Arc<str> {
        &self.settings.classes[self.layout.split_in_engine(greeting.link.lane).0].name
    }

    fn engine(&self, greeting: &Greeting) -> &Engine {
        &self.engines[greeting.engine]
    }

    fn send(&self, greeting: &Greeting, packet: Vec<u8>) {
        self.engine(greeting).update(|state| state.greet(greeting.link, packet));
    }

    fn dismiss(&mut self, greeting: &Greeting, error: Error) {
        let is_verdict = matches!(
            error.kind(),
            ErrorKind::Refused | ErrorKind::Protocol | ErrorKind::ShuttingDown
        );
        // A client that was merely slow should try again, so it hears no refusal.
        let tells = is_verdict && matches!(greeting.ticket.purpose, Purpose::Accept(_));
        let last = if tells { refusal(&error) } else { Vec::new() };
        self.engine(greeting).update(|state| state.dismiss(greeting.link, last));
        match greeting.ticket.purpose {
            Purpose::Dial(dial) => self.address_failed(dial, error, is_verdict, is_verdict),
            Purpose::Accept(_) if error.kind() == ErrorKind::ShuttingDown => {}
            Purpose::Accept(_) => {
                tracing::warn!(peer = greeting.info.peer, %error, "did not admit a peer");
            }
        }
    }

    /// Dismisses the links whose handshake has run out of time.
    pub(super) fn expire_greetings(&mut self, now: Instant) {
        let late = self.greetings.extract_if(.., |_, greeting| greeting.ticket.deadline <= now);
        for (_, greeting) in late.collect::<Vec<_>>() {
            let message = "the peer did not finish the handshake in time; is it stopped?";
            let error = Error::new(ErrorKind::Unreachable, message);
            self.dismiss(&greeting, error.context(greeting.stage()));
        }
    }
}

impl Greeting {
    fn can_encrypt(&self) -> bool {
        matches!(self.info.exposure, Exposure::Loopback | Exposure::Network)
            && self.handshake.key_name().is_some()
    }

    fn stage(&self) -> String {
        match (&self.expecting, self.info.probe) {
            (Expecting::Hello, _) | (_, 0) => "the handshake was cut short".into(),
            (_, probe) => format!(
                "small packets cross the path, and a probe of {probe} bytes did not (check the MTU \
                 of every hop)"
            ),
        }
    }
}
