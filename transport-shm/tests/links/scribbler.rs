//! A peer that makes any offer, and then writes anything into the memory that it shares. The fuzz
//! targets `shm_offer` and `shm_ring` run these checks too.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};

use arbitrary::{Result, Unstructured};
use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::{pread, pwrite},
    net::{self, *},
};
use verbline_core::transport::{Close, Doorbell::Now, FaultKind, LinkId};
use verbline_seam_test::Node;

use crate::node::node;

const OFFER: &[u8] = b"verbline rings 1";
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const LINE: u64 = 64;
const RING_LINES: u32 = 4096;
const FIRST_LINE: u64 = 4096;
const MAX_PACKET: usize = 32 * 1024 - 4;
const SPACE: usize = rustix::cmsg_space!(ScmRights(4));

/// A socket that the victim has accepted, and what it offered there: its ring and its bell.
struct Rogue {
    socket: OwnedFd,
    offered: Vec<OwnedFd>,
}

impl Rogue {
    fn dial(victim: &mut Node) -> Self {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let name = format!("verbline/{}", victim.target);
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        victim.control();
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&socket, &mut [IoSliceMut::new(&mut [0; 64])], &mut rights, RecvFlags::DONTWAIT)
            .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(offered)) = rights.drain().next() else {
            panic!("the victim offered no memory");
        };
        Self { socket, offered: offered.collect() }
    }

    /// The sizes of a ring and of a bell.
    fn sizes(&self) -> [u64; 2] {
        [0, 1].map(|index| fs::fstat(&self.offered[index]).unwrap().st_size as u64)
    }

    /// Returns the link, if the victim takes the offer.
    fn offer(&self, victim: &mut Node, text: &[u8], fds: &[OwnedFd]) -> Option<LinkId> {
        let (fds, mut space): (Vec<_>, _) =
            (fds.iter().map(AsFd::as_fd).collect(), [MaybeUninit::uninit(); SPACE]);
        let mut rights = SendAncillaryBuffer::new(&mut space);
        assert!(rights.push(SendAncillaryMessage::ScmRights(&fds)));
        sendmsg(&self.socket, &[IoSlice::new(text)], &mut rights, SendFlags::empty()).unwrap();
        victim.engine.log.opened.clear();
        victim.control();
        victim.engine.log.opened.pop()
    }
}

fn memory(len: u64, seals: SealFlags) -> OwnedFd {
    let fd = fs::memfd_create("rogue", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&fd, len).unwrap();
    fs::fcntl_add_seals(&fd, seals).unwrap();
    fd
}

/// Lets `misbehave` loose on a node, and checks that an honest link of its lane works afterwards.
fn endure<T>(misbehave: impl FnOnce(&mut Node) -> T) -> T {
    let (mut victim, mut honest) = (node(), node());
    let (near, far) = honest.connect(&mut victim);
    let outcome = misbehave(&mut victim);
    assert!(honest.engine.send(near, &[1], Now) && victim.engine.send(far, &[2], Now));
    for (node, link, packet) in [(&mut victim, far, [1]), (&mut honest, near, [2])] {
        node.engine.maintain();
        node.engine.poll();
        assert_eq!(node.link(link).packets, [packet]);
    }
    outcome
}

/// Returns whether the offer was taken.
pub fn check_offer(bytes: &[u8]) -> Result<bool> {
    let mut input = Unstructured::new(bytes);
    endure(|victim| {
        let rogue = Rogue::dial(victim);
        let (mut fds, mut sound) = (Vec::new(), Vec::new());
        for &size in rogue.sizes().iter().cycle().take(*input.choose(&[2, 2, 2, 0, 1, 3, 4])?) {
            let flaw = input.int_in_range(0..=15)?;
            sound.push(flaw < 10);
            fds.push(match flaw {
                0..10 => memory(size, SEALS),
                10 | 11 => memory(*input.choose(&[0, size - 1, size + 1, 1 << 40])?, SEALS),
                12 => memory(size, SEALS - SealFlags::SHRINK),
                13 => memory(size, SEALS | SealFlags::WRITE),
                14 => memory(size, SealFlags::empty()),
                _ => net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap(),
            });
        }
        let mut text = OFFER.to_vec();
        if input.ratio(1, 4)? {
            text.truncate(input.int_in_range(0..=OFFER.len())?);
            text.extend(input.arbitrary::<&[u8]>()?);
        }
        let link = rogue.offer(victim, &text, &fds);
        let is_sound = text == OFFER && sound.starts_with(&[true, true]);
        // Spare descriptors are closed if there is room to receive them, and refused otherwise.
        assert!(link.is_some() == is_sound || is_sound && fds.len() > 2);
        assert_eq!(victim.engine.failures.len(), usize::from(link.is_none()));
        Ok(link.is_some())
    })
}

/// Returns how many packets the victim found, and whether it gave the link up as garbage.
pub fn check_ring(bytes: &[u8]) -> Result<(usize, bool)> {
    let mut input = Unstructured::new(bytes);
    endure(|victim| {
        let rogue = Rogue::dial(victim);
        let own = rogue.sizes().map(|size| memory(size, SEALS));
        let link = rogue.offer(victim, OFFER, &own).expect("a sound offer");
        let ([read, _], [written, _]) = (rogue.offered.first_chunk().unwrap(), &own);
        let engine = &mut victim.engine;
        while !input.is_empty() {
            match input.int_in_range(0..=15)? {
                0..5 => forge_header(&mut input, read)?,
                5 => scribble(&mut input, &rogue.offered)?,
                6 => scribble(&mut input, &own)?,
                7 => forge_position(&mut input, written)?,
                8..12 => {
                    _ = engine.send(link, &vec![7; MAX_PACKET >> input.int_in_range(0..=6)?], Now)
                }
                12 => _ = engine.lane.arm(),
                13 => _ = send(&rogue.socket, &[0], SendFlags::DONTWAIT),
                14 => engine.maintain(),
                _ => {}
            }
            engine.poll();
        }
        let ended = engine.log.links.remove(&link).unwrap();
        engine.lane.close(link, Close::Abort);
        Ok((ended.packets.len(), ended.closed.is_some_and(|it| it.kind == FaultKind::Garbage)))
    })
}

fn read_position(ring: &OwnedFd) -> u32 {
    let mut word = [0; 4];
    pread(ring, &mut word, 0).unwrap();
    u32::from_ne_bytes(word)
}

/// Publishes a packet where the victim reads next, seldom of an impossible length.
fn forge_header(input: &mut Unstructured<'_>, ring: &OwnedFd) -> Result<()> {
    let position = read_position(ring);
    let longest = if input.ratio(1, 32)? { u16::MAX.into() } else { MAX_PACKET as u32 };
    let header = input.int_in_range(0..=longest)? << 16 | (position / RING_LINES) & 0xffff;
    pwrite(ring, &header.to_ne_bytes(), FIRST_LINE + u64::from(position % RING_LINES) * LINE)
        .unwrap();
    Ok(())
}

/// Claims to have read up to somewhere near the truth, before or beyond the writer.
fn forge_position(input: &mut Unstructured<'_>, ring: &OwnedFd) -> Result<()> {
    let position =
        read_position(ring).max(RING_LINES).wrapping_add_signed(input.int_in_range(-512..=2048)?);
    pwrite(ring, &position.to_ne_bytes(), 0).unwrap();
    Ok(())
}

/// Writes any bytes over the control words, or anywhere.
fn scribble(input: &mut Unstructured<'_>, memories: &[OwnedFd]) -> Result<()> {
    let memory = input.choose(memories)?;
    let size = fs::fstat(memory).unwrap().st_size as u64;
    let start = match input.ratio(1, 4)? {
        true => input.int_in_range(0..=2)? * 2 * LINE,
        false => input.int_in_range(0..=size - 1)?,
    };
    let mut bytes = input.arbitrary::<[u8; 4]>()?.repeat(1 << input.int_in_range(0..=12)?);
    bytes.truncate((size - start) as usize);
    pwrite(memory, &bytes, start).unwrap();
    Ok(())
}
