//! The four packets that admit a link: hello, hello, [`Join`] and [`Welcome`].
//!
//! With a cluster key the hellos are the two messages of Noise NNpsk0, and the other two are sealed
//! with its result. A first hello can be replayed, so a server trusts a link only from the join on.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use snow::{HandshakeState, TransportState};

use crate::{ClusterKey, Error, ErrorKind, error::peer_text, session::Terms, wire::clipped};

const MAGIC: &[u8; 8] = b"verbline";
/// Two nodes talk only if these are equal. The magic, this and the refusal never change form.
const VERSION: u8 = 1;
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// More than any hello, join or welcome.
const LONGEST: usize = 256;

const REFUSAL: u8 = 0;
const OPEN_HELLO: u8 = 1;
const KEYED_HELLO: u8 = 2;
const MESSAGE: u8 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) terms: Terms,
    pub(crate) epoch: u32,
    pub(crate) resume: Option<Resume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resume {
    pub(crate) session: u128,
    pub(crate) received: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) terms: Terms,
    pub(crate) session: u128,
    pub(crate) received: u32,
    /// What to dial with to reach the session's engine again.
    pub(crate) hint: u32,
}

/// One end of a handshake. Each end writes and reads a hello, and then seals and opens a message.
pub(super) enum Handshake {
    Open,
    Proving(Box<HandshakeState>),
    Proven(Box<TransportState>),
}

impl Handshake {
    pub(super) fn new(key: Option<&ClusterKey>, dialled: bool) -> Result<Self, Error> {
        let Some(key) = key else { return Ok(Self::Open) };
        let prologue = packet(KEYED_HELLO, &[]);
        let builder = snow::Builder::new(NOISE.parse().map_err(cipher_failed)?);
        let builder = builder.prologue(&prologue).and_then(|builder| builder.psk(0, key.bytes()));
        let state = builder.and_then(|builder| {
            if dialled { builder.build_initiator() } else { builder.build_responder() }
        });
        Ok(Self::Proving(Box::new(state.map_err(cipher_failed)?)))
    }

    pub(super) fn write_hello(&mut self) -> Result<Vec<u8>, Error> {
        let Self::Proving(state) = self else { return Ok(packet(OPEN_HELLO, &[])) };
        let mut body = [0; LONGEST];
        let len = state.write_message(&[], &mut body).map_err(cipher_failed)?;
        self.advance()?;
        Ok(packet(KEYED_HELLO, &body[..len]))
    }

    pub(super) fn read_hello(&mut self, bytes: &[u8]) -> Result<(), Error> {
        match (parse(bytes)?, &mut *self) {
            ((OPEN_HELLO, _), Self::Open) => Ok(()),
            ((KEYED_HELLO, body), Self::Proving(state)) => {
                state.read_message(body, &mut []).map_err(wrong_key)?;
                self.advance()
            }
            ((OPEN_HELLO, _), _) => {
                Err(refused("the server needs a cluster key; give the client it"))
            }
            ((KEYED_HELLO, _), _) => {
                Err(refused("the client has a cluster key and the server has none"))
            }
            _ => Err(Error::garbage("its first packet is not a hello")),
        }
    }

    fn advance(&mut self) -> Result<(), Error> {
        if matches!(self, Self::Proving(state) if state.is_handshake_finished())
            && let Self::Proving(state) = std::mem::replace(self, Self::Open)
        {
            *self = Self::Proven(Box::new(state.into_transport_mode().map_err(cipher_failed)?));
        }
        Ok(())
    }

    pub(super) fn seal(&mut self, message: &impl Serialize) -> Result<Vec<u8>, Error> {
        let plain = postcard::to_stdvec(message).map_err(cipher_failed)?;
        let mut sealed = [0; LONGEST];
        let body = match self {
            Self::Open => &plain[..],
            Self::Proving(_) => return Err(cipher_failed("the hellos are not done")),
            Self::Proven(state) => {
                let len = state.write_message(&plain, &mut sealed).map_err(cipher_failed)?;
                &sealed[..len]
            }
        };
        Ok(packet(MESSAGE, body))
    }

    pub(super) fn open<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> Result<T, Error> {
        let mut opened = [0; LONGEST];
        let plain = match (parse(bytes)?, self) {
            ((MESSAGE, body), Self::Open) => body,
            ((MESSAGE, body), Self::Proven(state)) => {
                let len = state.read_message(body, &mut opened).map_err(wrong_key)?;
                &opened[..len]
            }
            _ => return Err(Error::garbage("a handshake packet is out of order")),
        };
        postcard::from_bytes(plain).map_err(|_| Error::garbage("a handshake packet is malformed"))
    }
}

/// Tells the other end why it is not admitted.
pub(super) fn refusal(error: &Error) -> Vec<u8> {
    packet(REFUSAL, clipped(&error.to_string()))
}

fn packet(kind: u8, body: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &[VERSION, kind], body].concat()
}

fn parse(bytes: &[u8]) -> Result<(u8, &[u8]), Error> {
    match bytes.strip_prefix(MAGIC) {
        Some([_, REFUSAL, reason @ ..]) => Err(refused(format!("refused: {}", peer_text(reason)))),
        Some([VERSION, kind, body @ ..]) => Ok((*kind, body)),
        Some([other, _, ..]) => Err(refused(format!(
            "one end speaks wire version {other} and the other {VERSION}; upgrade the older"
        ))),
        _ => Err(Error::garbage("it does not speak verbline")),
    }
}

fn refused(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Refused, why)
}

fn wrong_key(_: snow::Error) -> Error {
    refused("the two ends have different cluster keys")
}

fn cipher_failed(cause: impl std::fmt::Display) -> Error {
    Error::system("carry out the handshake", cause)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn join() -> Join {
        let resume = Some(Resume { session: u128::MAX, received: u32::MAX });
        Join { terms: Terms::of(&Settings::default()), epoch: u32::MAX, resume }
    }

    /// Returns the client's two packets, and what the server made of them.
    fn run(
        client: Option<&ClusterKey>,
        server: Option<&ClusterKey>,
    ) -> Result<[Vec<u8>; 2], Error> {
        let (mut client, mut server) =
            (Handshake::new(client, true)?, Handshake::new(server, false)?);
        let hello = client.write_hello()?;
        server.read_hello(&hello)?;
        client.read_hello(&server.write_hello()?)?;
        let sealed = client.seal(&join())?;
        assert_eq!(server.open::<Join>(&sealed)?, join());
        Ok([hello, sealed])
    }

    #[test]
    fn only_equal_keys_are_admitted() {
        let (ours, other) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
        let keys = [None, Some(&ours), Some(&other)];
        for (client, server) in keys.iter().flat_map(|client| keys.map(|server| (*client, server)))
        {
            let refusal = run(client, server).err().map(|error| error.kind());
            assert_eq!(refusal, (client != server).then_some(ErrorKind::Refused));
        }
    }

    #[test]
    fn a_recorded_handshake_cannot_be_replayed() {
        let key = ClusterKey::generate().unwrap();
        let [hello, sealed] = run(Some(&key), Some(&key)).unwrap();
        let mut server = Handshake::new(Some(&key), false).unwrap();
        server.read_hello(&hello).unwrap();
        server.write_hello().unwrap();
        assert_eq!(server.open::<Join>(&sealed).unwrap_err().kind(), ErrorKind::Refused);
    }

    #[test]
    fn a_server_without_the_key_cannot_pass_for_one_with_it() {
        let key = ClusterKey::generate().unwrap();
        for answer in [packet(OPEN_HELLO, &[]), packet(KEYED_HELLO, &[9; 48])] {
            let mut client = Handshake::new(Some(&key), true).unwrap();
            client.write_hello().unwrap();
            assert_eq!(client.read_hello(&answer).unwrap_err().kind(), ErrorKind::Refused);
        }
    }

    #[test]
    fn another_version_is_named_at_both_ends() {
        let error = Handshake::Open.read_hello(b"verbline\x09\x01").unwrap_err();
        let told = Handshake::Open.read_hello(&refusal(&error)).unwrap_err();
        assert!(told.to_string().contains("wire version 9 and the other 1"), "{told}");
    }
}
