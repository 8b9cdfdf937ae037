//! The C entry points. They find the fabric, translate pointers and report errors as C does.
//!
//! Each has the safety conditions of the library function that it stands for.

mod cm;
mod interfaces;
mod pool;
mod verbs;

use std::{
    ffi::c_int,
    os::fd::{BorrowedFd, RawFd},
    ptr, thread,
    time::{Duration, Instant},
};

pub(crate) use pool::Lease;
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{OFlags, fcntl_getfl},
};
pub(crate) use verbs::context_ops;

use crate::{
    Rule,
    breach::Outcome,
    handle::{Object, Origin, tag_of},
    shared::inside,
    world::{Clock, World},
};

/// How long a destroy waits for another thread to acknowledge an event, before that is a breach.
const ACK_PATIENCE: Duration = Duration::from_secs(5);

/// The result of a call, or its error number.
type Returned<T = ()> = Result<T, c_int>;

fn call_as<R>(origin: &Origin, work: impl FnOnce(&mut World) -> Outcome<R>) -> Returned<R> {
    let process = origin.process;
    let fabric = origin.fabric.upgrade().ok_or(libc::ENODEV)?;
    let result = fabric.with(|world| {
        let outcome = work(world);
        world.judge(process, outcome)
    });
    inside(|| drop(fabric));
    result
}

/// Runs `work` on the object behind a C struct.
///
/// # Safety
///
/// The model made `object`, and it is live or was destroyed only recently.
unsafe fn call<T: Object, R>(
    object: *mut T,
    work: impl FnOnce(&mut World, T::Key) -> Outcome<R>,
) -> Returned<R> {
    // SAFETY: the caller vouches for the object.
    let tag = unsafe { tag_of(object) };
    call_as(&tag.origin, |world| work(world, tag.key()?))
}

/// As [`call`], but first waits while another thread holds an event of the object.
unsafe fn destroy<T: Object>(
    object: *mut T,
    held_elsewhere: impl Fn(&World, T::Key) -> bool,
    work: impl Fn(&mut World, T::Key) -> Outcome,
) -> Returned {
    let mut deadline = None;
    let mut attempt = |world: &mut World, key| {
        let waits = world.agenda.clock == Clock::Real
            && held_elsewhere(world, key)
            && Instant::now() < *deadline.get_or_insert_with(|| Instant::now() + ACK_PATIENCE);
        if waits { Ok(false) } else { work(world, key).map(|()| true) }
    };
    // SAFETY: the caller vouches for the object.
    while !unsafe { call(object, &mut attempt) }? {
        thread::yield_now();
    }
    Ok(())
}

/// As [`call`], but waits for an event if `fd`, the object's descriptor, is a blocking one.
unsafe fn read_event<T: Object, R>(
    object: *mut T,
    fd: RawFd,
    read: impl Fn(&mut World, T::Key) -> Outcome<R>,
) -> Returned<R> {
    // SAFETY: it is used only once the object has proved live, and the object owns it.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let blocks = || fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
    let attempt = |world: &mut World, key| match read(world, key) {
        Err(refusal) if refusal.errno == libc::EAGAIN && blocks() => match world.agenda.clock {
            Clock::Real => Ok(None),
            Clock::Virtual => Rule::WouldBlock.refuse(libc::EAGAIN, "no event is queued"),
        },
        other => other.map(Some),
    };
    loop {
        // SAFETY: the caller vouches for the object.
        if let Some(event) = unsafe { call(object, attempt) }? {
            return Ok(event);
        }
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], None).map_err(|it| it.raw_os_error())?;
    }
}

/// # Safety
///
/// `start` points to `len` items, unless it is null or `len` is not positive.
unsafe fn items<'a, T>(start: *const T, len: impl TryInto<usize>) -> &'a [T] {
    match len.try_into() {
        // SAFETY: the caller vouches for the items.
        Ok(len) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, len) },
        _ => &[],
    }
}

fn set_errno(errno: c_int) {
    // SAFETY: the C library gives each thread a live `errno`.
    unsafe { *libc::__errno_location() = errno };
}

/// The convention of most verbs. `errno` is cleared, because the manual does not promise it.
fn error_number(result: Returned) -> c_int {
    result.inspect_err(|_| set_errno(0)).err().unwrap_or(0)
}

/// The convention of rdma_cm and of the verbs that read events.
fn minus_one(result: Returned) -> c_int {
    result.map_err(set_errno).map_or(-1, |()| 0)
}

/// The convention of the calls that create an object.
fn or_null<T>(result: Returned<*mut T>) -> *mut T {
    result.map_err(set_errno).unwrap_or(ptr::null_mut())
}

/// Declares C functions whose bodies rely on the contract of their namesakes.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $output:ty)? $body:block)*) => {$(
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) $(-> $output)? {
            // SAFETY: the caller keeps the contract of the library function with this name.
            unsafe { $body }
        }
    )*};
}
use entry_points;
