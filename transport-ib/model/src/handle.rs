//! The C structs that the model hands out, and the way back from one to its object.

use std::{
    ptr::NonNull,
    sync::{
        Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use verbline_ib_sys::*;

use crate::{
    breach::{Outcome, Rule, require},
    shared::Shared,
    world::*,
};

/// A C struct that stands for an object of the model.
pub(crate) trait Object: 'static {
    type Key: Copy;
}

macro_rules! objects {
    ($($public:ty => $key:ty),*) => { $(impl Object for $public { type Key = $key; })* };
}

objects!(
    ibv_context => ContextKey, ibv_pd => PdKey, ibv_mr => MrKey, ibv_mw => MwKey,
    ibv_comp_channel => ChannelKey, ibv_cq => CqKey, ibv_srq => SrqKey, ibv_qp => QpKey,
    rdma_event_channel => CmChannelKey, rdma_cm_id => IdKey, rdma_cm_event => CmEventKey
);

/// Whom an object belongs to.
#[derive(Clone)]
pub(crate) struct Origin {
    pub fabric: Weak<Shared>,
    pub process: ProcessKey,
}

/// What follows a C struct in memory, unseen by its user.
pub(crate) struct Tag<K> {
    pub origin: Origin,
    key: K,
    destroyed: AtomicBool,
    /// Set on an empty CQ, so that busy-polling it does not contend for the fabric's lock.
    idle: AtomicBool,
}

impl<K: Copy> Tag<K> {
    /// The object's key. Holds for as long as the fabric stays locked.
    pub fn key(&self) -> Outcome<K> {
        if self.destroyed.load(Relaxed) {
            let name = std::any::type_name::<K>().rsplit(':').next().unwrap_or_default();
            return Rule::UseAfterDestroy.refuse(libc::EINVAL, format!("a destroyed {name}"));
        }
        Ok(self.key)
    }

    pub fn is_idle(&self) -> bool {
        self.idle.load(Relaxed)
    }
}

#[repr(C)]
struct Tagged<T: Object> {
    public: T,
    tag: Tag<T::Key>,
}

/// # Safety
///
/// `public` came from [`Handle::pointer`], and that handle outlives the result.
pub(crate) unsafe fn tag_of<'a, T: Object>(public: *mut T) -> &'a Tag<T::Key> {
    assert!(!public.is_null(), "a null {} was passed to the model", std::any::type_name::<T>());
    // SAFETY: the struct is the first field of a live `Tagged`.
    unsafe { &(*public.cast::<Tagged<T>>()).tag }
}

/// The key of an optional argument, which must belong to the same process as the main one.
///
/// # Safety
///
/// `public` is null, or as for [`tag_of`].
pub(crate) unsafe fn key_of<T: Object>(public: *mut T, owner: &Origin) -> Outcome<Option<T::Key>> {
    if public.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller vouches for the pointer.
    let tag = unsafe { tag_of(public) };
    let same = tag.origin.process == owner.process && tag.origin.fabric.ptr_eq(&owner.fabric);
    require(same, "objects of two processes in one call")?;
    tag.key().map(Some)
}

/// Owns a C struct. It is no `Box`, because the user keeps a pointer to it.
pub(crate) struct Handle<T: Object>(NonNull<Tagged<T>>);

// SAFETY: the pointers in the C structs are only followed under the fabric's lock, or by the user.
unsafe impl<T: Object> Send for Handle<T> {}

impl<T: Object> Handle<T> {
    pub fn new(public: T, origin: Origin, key: T::Key) -> Self {
        let tag = Tag { origin, key, destroyed: false.into(), idle: true.into() };
        Self(Box::leak(Box::new(Tagged { public, tag })).into())
    }

    pub fn pointer(&self) -> *mut T {
        self.0.as_ptr().cast()
    }

    fn tag(&self) -> &Tag<T::Key> {
        // SAFETY: this handle is borrowed for as long as the result.
        unsafe { tag_of(self.pointer()) }
    }

    pub fn set_idle(&self, idle: bool) {
        self.tag().idle.store(idle, Relaxed);
    }

    pub fn mark_destroyed(&self) {
        self.set_idle(false);
        self.tag().destroyed.store(true, Relaxed);
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and only this handle frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
