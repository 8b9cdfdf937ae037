//! What each end sends first: the dialler's hello, and the listener's answer.

use std::io::IoSlice;

use arrayvec::ArrayVec;
use rustix::io::Errno;

use crate::socket::{Ended, Socket};

/// Changes with the format of the stream.
pub(crate) const VERSION: u8 = 1;
/// The empty line makes a server that speaks in lines answer at once, instead of waiting for more.
const HELLO: &[u8] = b"VERBLINE\r\n\r\n";
/// Unlike the hello, so that an echo is no answer.
const ANSWER: &[u8] = b"verbline";
const HELLO_LEN: usize = HELLO.len() + 1 + size_of::<u32>();
const ANSWER_LEN: usize = ANSWER.len() + 2;

#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Welcome,
    Refused,
}

/// Why a preamble will not come.
pub(crate) enum Failure {
    Foreign,
    OtherVersion(u8),
    Ended(Ended),
}

/// Returns whether it went. A socket that has sent nothing yet takes all of it or none.
pub(crate) fn send_hello(socket: &Socket, hint: u32) -> Result<bool, Errno> {
    let parts = [HELLO, &[VERSION], &hint.to_le_bytes()];
    Ok(socket.send(&parts.map(IoSlice::new))? > 0)
}

/// Returns whether it went.
pub(crate) fn send_answer(socket: &Socket, answer: Answer) -> bool {
    socket.send(&[ANSWER, &[VERSION, answer as u8]].map(IoSlice::new)) == Ok(ANSWER_LEN)
}

/// As much of the peer's preamble as has arrived.
#[derive(Default)]
pub(crate) struct Preamble(ArrayVec<u8, HELLO_LEN>);

impl Preamble {
    /// The hint, once the hello is whole.
    pub(crate) fn read_hello(&mut self, socket: &Socket) -> Result<Option<u32>, Failure> {
        Ok(self.read(socket, HELLO)?.map(u32::from_le_bytes))
    }

    pub(crate) fn read_answer(&mut self, socket: &Socket) -> Result<Option<Answer>, Failure> {
        let answer = |[code]: [u8; 1]| if code == 0 { Answer::Welcome } else { Answer::Refused };
        Ok(self.read(socket, ANSWER)?.map(answer))
    }

    /// Reads `magic`, the version and `N` bytes, and nothing of the packets behind them.
    fn read<const N: usize>(
        &mut self,
        socket: &Socket,
        magic: &[u8],
    ) -> Result<Option<[u8; N]>, Failure> {
        let missing = &mut [0; HELLO_LEN][self.0.len()..magic.len() + 1 + N];
        let len = socket.receive(missing).map_err(Failure::Ended)?;
        self.0.extend(missing[..len].iter().copied());
        let (start, rest) = self.0.split_at(magic.len().min(self.0.len()));
        match *rest {
            _ if !magic.starts_with(start) => Err(Failure::Foreign),
            [] => Ok(None),
            [VERSION, ref fields @ ..] => Ok(fields.try_into().ok()),
            [version, ..] => Err(Failure::OtherVersion(version)),
        }
    }
}
