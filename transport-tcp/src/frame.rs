//! A packet on the stream: its length, its bytes, and a tag if the link is encrypted.

use verbline_core::transport::{Fault, FaultKind};

use crate::cipher::{Cipher, TAG};

pub(crate) const MAX_PACKET: usize = 64 * 1024;
pub(crate) const HEADER: usize = size_of::<u32>();
pub(crate) const MAX_FRAME: usize = HEADER + MAX_PACKET + TAG;

/// How one direction of a link turns packets into frames, or back.
#[derive(Default)]
pub(crate) struct Framing(Option<Box<Cipher>>);

impl Framing {
    pub(crate) fn encrypted(cipher: Cipher) -> Self {
        Self(Some(Box::new(cipher)))
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn frame_len(&self, packet: usize) -> usize {
        HEADER + packet + if self.is_plain() { 0 } else { TAG }
    }

    /// Finishes a frame that has its packet in place.
    #[inline]
    pub(crate) fn seal(&mut self, frame: &mut [u8]) {
        let header = header(frame.len() - self.frame_len(0));
        frame[..HEADER].copy_from_slice(&header);
        if let Some(cipher) = &mut self.0 {
            cipher.seal(header, &mut frame[HEADER..]);
        }
    }

    /// The packet that `bytes` start with, if its frame is whole.
    #[inline]
    pub(crate) fn open<'a>(&mut self, bytes: &'a mut [u8]) -> Result<Option<&'a [u8]>, Fault> {
        let Some(&header) = bytes.first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(header) as usize;
        if !(1..=MAX_PACKET).contains(&len) {
            return Err(impossible(len));
        }
        let Some(body) = bytes.get_mut(HEADER..self.frame_len(len)) else { return Ok(None) };
        match &mut self.0 {
            Some(cipher) => cipher.open(header, body).map(Some).ok_or_else(forged),
            None => Ok(Some(body)),
        }
    }
}

#[inline]
pub(crate) fn header(packet: usize) -> [u8; HEADER] {
    (packet as u32).to_le_bytes()
}

#[cold]
fn impossible(len: usize) -> Fault {
    let message = format!("it sent a packet of {len} bytes, and one has from 1 to {MAX_PACKET}");
    Fault::new(FaultKind::Garbage, message)
}

#[cold]
fn forged() -> Fault {
    let message = "a packet failed authentication: something on the path changes the stream";
    Fault::new(FaultKind::Garbage, message)
}
