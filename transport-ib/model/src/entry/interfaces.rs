//! The C library's list of a host's addresses.

use std::{ffi::c_int, ptr};

use verbline_ib_sys::{ifaddrs, sockaddr_storage};

use super::{Returned, call_as, minus_one};
use crate::{cm::storage_of, handle::Origin};

#[repr(C)]
struct Entry {
    public: ifaddrs,
    address: sockaddr_storage,
}

/// # Safety
///
/// `out` can be written.
#[inline(never)]
pub(super) unsafe fn list_interfaces(caller: Returned<Origin>, out: *mut *mut ifaddrs) -> c_int {
    let interfaces = caller.and_then(|it| call_as(&it, |world| Ok(world.interfaces(it.process))));
    minus_one(interfaces.map(|interfaces| {
        let list = interfaces.into_iter().rfold(ptr::null_mut(), |next, (ip, has_carrier)| {
            let public = ifaddrs {
                ifa_next: next,
                ifa_name: c"model".as_ptr().cast_mut(),
                ifa_flags: (libc::IFF_UP | if has_carrier { libc::IFF_RUNNING } else { 0 }) as _,
                ifa_addr: ptr::null_mut(),
                ifa_netmask: ptr::null_mut(),
                ifa_ifu: ptr::null_mut(),
                ifa_data: ptr::null_mut(),
            };
            let address = storage_of(Some((ip, 0).into()));
            let entry = Box::into_raw(Box::new(Entry { public, address }));
            // SAFETY: the entry was just allocated.
            unsafe { (*entry).public.ifa_addr = (&raw mut (*entry).address).cast() };
            entry.cast()
        });
        // SAFETY: the caller vouches for the pointer.
        unsafe { out.write(list) }
    }))
}

pub(super) unsafe extern "C" fn freeifaddrs(mut list: *mut ifaddrs) {
    while !list.is_null() {
        // SAFETY: `list_interfaces` leaked each entry, and the caller gives the list back once.
        list = unsafe { Box::from_raw(list.cast::<Entry>()) }.public.ifa_next;
    }
}
