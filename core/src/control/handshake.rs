//! The four packets that admit a link: two hellos, a join and its answer.
//!
//! With a cluster key the hellos are the two messages of Noise NNpsk0, and the other two are sealed
//! with its result. A first hello can be replayed, so a server trusts a link only from the join on.

use std::{mem, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use snow::{HandshakeState, TransportState};

use crate::{
    ClusterKey, Error, ErrorKind, Keyring, error::peer_text, transport::MIN_PACKET, wire::clipped,
};

const MAGIC: &[u8; 8] = b"verbline";
/// Two nodes talk only if these are equal. The magic, this and the refusal never change form.
const VERSION: u8 = 2;
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";

const REFUSAL: u8 = 0;
const OPEN_HELLO: u8 = 1;
const KEYED_HELLO: u8 = 2;
const MESSAGE: u8 = 3;
const DRAINING: u8 = 4;

/// One end of a handshake. After the hellos, each end seals one message and opens one.
#[derive(Default)]
pub(super) struct Handshake {
    cipher: Cipher,
    key: Option<(Arc<str>, ClusterKey)>,
}

#[derive(Default)]
enum Cipher {
    #[default]
    None,
    Proving(Box<HandshakeState>),
    Proven(Box<TransportState>),
}

impl Handshake {
    /// The name of the key in use.
    pub(super) fn key_name(&self) -> Option<Arc<str>> {
        self.key.as_ref().map(|(name, _)| name.clone())
    }

    /// Fails if the key of the hellos has since been taken from `keys`.
    pub(super) fn check_key(&self, keys: &Keyring) -> Result<(), Error> {
        let is_held = |(_, key): &(_, ClusterKey)| keys.named().iter().any(|(_, it)| it == key);
        self.key.as_ref().is_none_or(is_held).then_some(()).ok_or_else(wrong_key)
    }

    /// Returns the client's hello.
    pub(super) fn begin(&mut self, keys: &Keyring) -> Result<Vec<u8>, Error> {
        let Some(named @ (_, key)) = keys.named().first() else {
            return Ok(packet(OPEN_HELLO, &[]));
        };
        let mut state = noise(key, true)?;
        let hello = write_hello(&mut state);
        (self.cipher, self.key) = (Cipher::Proving(Box::new(state)), Some(named.clone()));
        hello
    }

    /// Reads the client's hello, and returns the server's.
    pub(super) fn answer(&mut self, keys: &Keyring, hello: &[u8]) -> Result<Vec<u8>, Error> {
        let Some(proof) = read_hello(hello, !keys.is_empty())? else {
            return Ok(packet(OPEN_HELLO, &[]));
        };
        // Trying each key costs a few hashes, and keeps their names off the wire.
        for named @ (_, key) in keys.named() {
            let mut state = noise(key, false)?;
            if state.read_message(proof, &mut []).is_ok() {
                let hello = write_hello(&mut state);
                (self.cipher, self.key) = (proven(state)?, Some(named.clone()));
                return hello;
            }
        }
        Err(wrong_key())
    }

    /// Reads the server's hello.
    pub(super) fn conclude(&mut self, hello: &[u8]) -> Result<(), Error> {
        let proof = read_hello(hello, self.key.is_some())?;
        if let (Some(proof), Cipher::Proving(mut state)) = (proof, mem::take(&mut self.cipher)) {
            state.read_message(proof, &mut []).map_err(|_| wrong_key())?;
            self.cipher = proven(*state)?;
        }
        Ok(())
    }

    /// Makes a packet of at least `padded` bytes.
    pub(super) fn seal(
        &mut self,
        message: &impl Serialize,
        padded: usize,
    ) -> Result<Vec<u8>, Error> {
        let mut plain = postcard::to_stdvec(message).map_err(cipher_failed)?;
        plain.resize(plain.len().max(padded), 0);
        let mut sealed = [0; MIN_PACKET];
        let body = match &mut self.cipher {
            Cipher::None => &plain[..],
            Cipher::Proving(_) => return Err(cipher_failed("the hellos are not done")),
            Cipher::Proven(state) => {
                let len = state.write_message(&plain, &mut sealed).map_err(cipher_failed)?;
                &sealed[..len]
            }
        };
        Ok(packet(MESSAGE, body))
    }

    pub(super) fn open<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> Result<T, Error> {
        let mut opened = [0; MIN_PACKET];
        let plain = match (parse(bytes)?, &mut self.cipher) {
            ((MESSAGE, body), Cipher::None) => body,
            ((MESSAGE, body), Cipher::Proven(state)) => {
                let len = state.read_message(body, &mut opened).map_err(|_| wrong_key())?;
                &opened[..len]
            }
            _ => return Err(Error::garbage("a handshake packet is out of order")),
        };
        postcard::from_bytes(plain).map_err(|_| Error::garbage("a handshake packet is malformed"))
    }
}

fn noise(key: &ClusterKey, dialled: bool) -> Result<HandshakeState, Error> {
    let prologue = packet(KEYED_HELLO, &[]);
    let builder = snow::Builder::new(NOISE.parse().map_err(cipher_failed)?);
    let builder = builder.prologue(&prologue).and_then(|builder| builder.psk(0, key.bytes()));
    let state = builder.and_then(|builder| {
        if dialled { builder.build_initiator() } else { builder.build_responder() }
    });
    state.map_err(cipher_failed)
}

fn proven(state: HandshakeState) -> Result<Cipher, Error> {
    Ok(Cipher::Proven(Box::new(state.into_transport_mode().map_err(cipher_failed)?)))
}

fn write_hello(state: &mut HandshakeState) -> Result<Vec<u8>, Error> {
    let mut body = [0; 64];
    let len = state.write_message(&[], &mut body).map_err(cipher_failed)?;
    Ok(packet(KEYED_HELLO, &body[..len]))
}

/// Returns the proof, which a hello has if and only if this end is `keyed`.
fn read_hello(bytes: &[u8], keyed: bool) -> Result<Option<&[u8]>, Error> {
    match (parse(bytes)?, keyed) {
        ((OPEN_HELLO, _), false) => Ok(None),
        ((KEYED_HELLO, proof), true) => Ok(Some(proof)),
        ((OPEN_HELLO, _), _) => Err(refused("the server needs a cluster key; give the client it")),
        ((KEYED_HELLO, _), _) => {
            Err(refused("the client has a cluster key and the server has none"))
        }
        _ => Err(Error::garbage("its first packet is not a hello")),
    }
}

/// Tells the other end why it is not admitted.
pub(super) fn refusal(error: &Error) -> Vec<u8> {
    let kind = if error.kind() == ErrorKind::ShuttingDown { DRAINING } else { REFUSAL };
    packet(kind, clipped(&error.to_string()))
}

fn packet(kind: u8, body: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &[VERSION, kind], body].concat()
}

fn parse(bytes: &[u8]) -> Result<(u8, &[u8]), Error> {
    match bytes.strip_prefix(MAGIC) {
        Some([_, REFUSAL, reason @ ..]) => Err(refused(format!("refused: {}", peer_text(reason)))),
        Some([VERSION, DRAINING, ..]) => Err(Error::draining()),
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

fn wrong_key() -> Error {
    refused("the two ends have different cluster keys")
}

fn cipher_failed(cause: impl std::fmt::Display) -> Error {
    Error::system("carry out the handshake", cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyring(keys: &[&ClusterKey]) -> Keyring {
        let named = keys.iter().zip(["first", "second"]);
        named.fold(Keyring::default(), |ring, (key, name)| ring.with(name, (*key).clone()))
    }

    /// The client's two packets, and the server's name for its key.
    type Record = ([Vec<u8>; 2], Option<Arc<str>>);

    fn run(client: &Keyring, server: &Keyring) -> Result<Record, Error> {
        let (mut near, mut far) = (Handshake::default(), Handshake::default());
        let hello = near.begin(client)?;
        near.conclude(&far.answer(server, &hello)?)?;
        let sealed = near.seal(&"join", 5000)?;
        assert!(sealed.len() > 5000);
        assert_eq!(far.open::<String>(&sealed)?, "join");
        Ok(([hello, sealed], far.key_name()))
    }

    #[test]
    fn only_a_key_that_the_server_holds_is_admitted() {
        let [ours, other, third] = [(); 3].map(|()| ClusterKey::generate().unwrap());
        let keys = [keyring(&[]), keyring(&[&ours]), keyring(&[&other])];
        for (client, server) in
            keys.iter().flat_map(|client| keys.iter().map(move |it| (client, it)))
        {
            let refusal = run(client, server).err().map(|error| error.kind());
            assert_eq!(refusal, (client != server).then_some(ErrorKind::Refused));
        }
        let both = keyring(&[&ours, &other]);
        assert_eq!(run(&keys[2], &both).unwrap().1.as_deref(), Some("second"));
        assert!(run(&keyring(&[&third, &ours]), &both).is_err());
    }

    #[test]
    fn a_key_that_is_withdrawn_after_the_hellos_admits_nobody() {
        let [old, new] = [(); 2].map(|()| ClusterKey::generate().unwrap());
        let (mut server, hello) =
            (Handshake::default(), Handshake::default().begin(&keyring(&[&old])));
        server.answer(&keyring(&[&old]), &hello.unwrap()).unwrap();
        server.check_key(&keyring(&[&new, &old])).unwrap();
        assert_eq!(server.check_key(&keyring(&[&new])).unwrap_err().kind(), ErrorKind::Refused);
    }

    #[test]
    fn a_recorded_handshake_cannot_be_replayed() {
        let keys = ClusterKey::generate().unwrap().into();
        let ([hello, sealed], _) = run(&keys, &keys).unwrap();
        let mut server = Handshake::default();
        server.answer(&keys, &hello).unwrap();
        assert_eq!(server.open::<String>(&sealed).unwrap_err().kind(), ErrorKind::Refused);
    }

    #[test]
    fn a_server_without_the_key_cannot_pass_for_one_with_it() {
        let keys = ClusterKey::generate().unwrap().into();
        for answer in [packet(OPEN_HELLO, &[]), packet(KEYED_HELLO, &[9; 48])] {
            let mut client = Handshake::default();
            client.begin(&keys).unwrap();
            assert_eq!(client.conclude(&answer).unwrap_err().kind(), ErrorKind::Refused);
        }
    }

    #[test]
    fn another_version_is_named_at_both_ends() {
        let error =
            Handshake::default().answer(&Keyring::default(), b"verbline\x09\x01").unwrap_err();
        let told = Handshake::default().conclude(&refusal(&error)).unwrap_err();
        assert!(told.to_string().contains("wire version 9 and the other 2"), "{told}");
    }
}
