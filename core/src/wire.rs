//! The bytes of an admitted session. `docs/protocol.md` specifies them.

use crate::{Error, ErrorKind, error::peer_text, transport::MIN_PACKET};

/// Both headers are one little-endian 64-bit word.
pub(crate) const HEADER: usize = 8;
/// A request's body starts with the id of its method.
pub(crate) const METHOD_ID: usize = 8;
/// The longest body that travels as one frame. A longer one is *large*, and goes in pieces.
pub(crate) const LONGEST_WHOLE: usize = MIN_PACKET - 2 * HEADER;
/// What a body may exceed the size limit by, so that a byte string of just that size still fits
/// beside its length, the method id and a timeout.
pub(crate) const FRAMING_ALLOWANCE: usize = 64;

/// How the peer broke the protocol.
pub(crate) type Violation = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PacketKind {
    /// Frames. The only kind that is numbered, takes credit and is replayed.
    Data = 1,
    /// Just the header: an acknowledgement, which is also the heartbeat.
    Ack = 2,
    /// The end of the session, and why, as text.
    Goodbye = 3,
    /// A goodbye from a server that has answered every call that it started.
    Drained = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PacketHeader {
    pub(crate) kind: PacketKind,
    /// How many unacknowledged data packets the sender of this one will take.
    pub(crate) window: u8,
    /// The low bits of the count of data packets before this one.
    pub(crate) number: u16,
    /// How many data packets the sender of this one has received.
    pub(crate) received: u32,
}

impl PacketHeader {
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; HEADER] {
        let word = self.kind as u64
            | u64::from(self.window) << 8
            | u64::from(self.number) << 16
            | u64::from(self.received) << 32;
        word.to_le_bytes()
    }

    #[inline]
    pub(crate) fn split(packet: &[u8]) -> Result<(Self, &[u8]), Violation> {
        let (header, body) = packet.split_first_chunk().ok_or("a packet has no header")?;
        let word = u64::from_le_bytes(*header);
        let kind = match word as u8 {
            1 => PacketKind::Data,
            2 => PacketKind::Ack,
            3 => PacketKind::Goodbye,
            4 => PacketKind::Drained,
            _ => return Err("a packet is of an unknown kind"),
        };
        let (window, number, received) = ((word >> 8) as u8, (word >> 16) as u16, word >> 32);
        Ok((Self { kind, window, number, received: received as u32 }, body))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    Request = 1,
    Reply = 2,
    /// Ends a call with a code and text.
    Failure = 3,
    /// Asks for a call to be ended early. It still gets its reply or failure.
    Cancel = 4,
    /// Announces the parts of a large request or reply, whose pieces follow.
    Begin = 5,
    Piece = 6,
    /// The next bytes of a call's stream, or with none its end.
    Data = 7,
    /// Lets a stream send this many more bytes.
    Credit = 8,
    /// A [`Note`](crate::memory::protocol::Note). These may also lead a packet of small messages.
    Note = 9,
    /// Bytes for a grant.
    Written = 10,
    /// Bytes that a note has asked for.
    Fetched = 11,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub(crate) kind: FrameKind,
    /// The caller's number for the call, which it reuses only after the answer.
    pub(crate) call: u32,
    pub(crate) body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The second byte is for flags that announce extensions. None is defined.
    #[inline]
    pub(crate) fn header(self) -> [u8; HEADER] {
        Self::header_of(self.kind, self.call, self.body.len())
    }

    #[inline]
    pub(crate) fn header_of(kind: FrameKind, call: u32, len: usize) -> [u8; HEADER] {
        debug_assert!(len <= usize::from(u16::MAX));
        (kind as u64 | (len as u64) << 16 | u64::from(call) << 32).to_le_bytes()
    }

    /// A packet holds the frames of small messages, or others, and never both.
    #[inline]
    pub(crate) fn travel_apart(frames: &[u8]) -> bool {
        frames.first().is_some_and(|&kind| kind >= FrameKind::Begin as u8)
    }

    /// As [`split`](Self::split), but quicker, if the first frame is sound and of this kind.
    #[inline(always)]
    pub(crate) fn split_if(kind: FrameKind, frames: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (header, rest) = frames.split_first_chunk()?;
        let word = Some(u64::from_le_bytes(*header)).filter(|&word| word as u16 == kind as u16)?;
        let (body, rest) = rest.split_at_checked(usize::from((word >> 16) as u16))?;
        Some((Self { kind, call: (word >> 32) as u32, body }, rest))
    }

    /// Splits the first frame from the rest of a packet.
    pub(crate) fn split(frames: &'a [u8]) -> Result<(Self, &'a [u8]), Violation> {
        let (header, rest) = frames.split_first_chunk().ok_or("a frame has no header")?;
        let word = u64::from_le_bytes(*header);
        let kind = match word as u16 {
            1 => FrameKind::Request,
            2 => FrameKind::Reply,
            3 => FrameKind::Failure,
            4 => FrameKind::Cancel,
            5 => FrameKind::Begin,
            6 => FrameKind::Piece,
            7 => FrameKind::Data,
            8 => FrameKind::Credit,
            9 => FrameKind::Note,
            10 => FrameKind::Written,
            11 => FrameKind::Fetched,
            _ => return Err("a frame has an unknown kind or flag"),
        };
        let len = usize::from((word >> 16) as u16);
        let (body, rest) = rest.split_at_checked(len).ok_or("a frame overruns its packet")?;
        Ok((Self { kind, call: (word >> 32) as u32, body }, rest))
    }
}

/// The kinds of error that a failure can name, by their codes from 1.
const FAILURES: [ErrorKind; 10] = [
    ErrorKind::Rejected,
    ErrorKind::UnknownMethod,
    ErrorKind::TypeMismatch,
    ErrorKind::Codec,
    ErrorKind::TooLarge,
    ErrorKind::Panicked,
    ErrorKind::Aborted,
    ErrorKind::Overloaded,
    ErrorKind::ShuttingDown,
    ErrorKind::DeadlineExceeded,
];

/// The body of a failure: a code, whether the handler may have run, and text.
pub(crate) fn failure(error: &Error) -> Vec<u8> {
    let code = FAILURES.iter().position(|&kind| kind == error.kind()).unwrap_or(0) + 1;
    [&[code as u8, error.may_have_run().into()], clipped(&error.to_string())].concat()
}

pub(crate) fn read_failure(body: &[u8]) -> Result<Error, Violation> {
    let &[code, may_have_run, ref text @ ..] = body else { return Err("a failure has no code") };
    let kind = usize::from(code).checked_sub(1).and_then(|at| FAILURES.get(at));
    let error = Error::new(*kind.ok_or("a failure has an unknown code")?, peer_text(text));
    Ok(error.with_may_have_run(may_have_run != 0))
}

/// The part of a reason that is sent, so that it always fits one frame.
pub(crate) fn clipped(reason: &str) -> &[u8] {
    &reason.as_bytes()[..reason.floor_char_boundary(512)]
}

/// Says that the request or the reply is longer than `longest_body` allows.
#[cold]
pub(crate) fn too_large(message: &str, longest_body: usize) -> String {
    let limit = longest_body - FRAMING_ALLOWANCE;
    format!("the {message} is over the limit of {limit} bytes; raise max_message_size at both ends")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_their_specified_bytes() {
        let header =
            PacketHeader { kind: PacketKind::Data, window: 4, number: 0x0201, received: 0x0605 };
        assert_eq!(header.to_bytes(), [1, 4, 1, 2, 5, 6, 0, 0]);
        assert_eq!(PacketHeader::split(&header.to_bytes()), Ok((header, &[][..])));

        let frame = Frame { kind: FrameKind::Reply, call: 0x0807, body: b"abc" };
        assert_eq!(frame.header(), [2, 0, 3, 0, 7, 8, 0, 0]);
        let packet = [&frame.header()[..], b"abc", b"next"].concat();
        assert_eq!(Frame::split(&packet), Ok((frame, &b"next"[..])));
    }
}
