//! The table of exported functions, and its loader.

use std::{error::Error as _, sync::OnceLock};

use libloading::Library;

use crate::types::*;

macro_rules! declare_api {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {
        /// The exported functions of libibverbs and librdmacm that verbline calls, and the two
        /// of the C library beneath them that list the host's addresses.
        ///
        /// [`Api::load`] fills it from the system's libraries. A test may fill it with its own.
        #[derive(Clone, Copy, Debug)]
        pub struct Api {
            $(
                #[doc = concat!("See `", stringify!($name), "(3)`.")]
                pub $name: unsafe extern "C" fn($($argument: $type),*) $(-> $output)?,
            )*
        }

        impl Api {
            fn resolve(libraries: &Libraries) -> Result<Self, LoadError> {
                Ok(Self {
                    // SAFETY: the field's type was generated from the function's C declaration.
                    $($name: unsafe { libraries.function(stringify!($name)) }?,)*
                })
            }
        }
    };
}

include!("generated/functions.rs");

impl Api {
    /// Opens the system's libraries on first use. They are never unloaded.
    pub fn load() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Result<(Api, Libraries), LoadError>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            let libraries =
                Libraries { verbs: open("libibverbs.so.1")?, cm: open("librdmacm.so.1")? };
            Ok((Self::resolve(&libraries)?, libraries))
        });
        loaded.as_ref().map(|(api, _)| api).map_err(LoadError::clone)
    }
}

/// Why the libraries cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    /// A library is missing or damaged.
    #[error(
        "cannot open {library} ({cause}): install rdma-core (on Debian and Ubuntu: libibverbs1, \
         librdmacm1 and ibverbs-providers)"
    )]
    Library {
        /// The library's file name.
        library: &'static str,
        /// What the dynamic loader said.
        cause: String,
    },
    /// The libraries are too old.
    #[error("the installed rdma-core lacks {0}: install version 23 or later")]
    Function(&'static str),
}

struct Libraries {
    verbs: Library,
    cm: Library,
}

impl Libraries {
    /// # Safety
    ///
    /// `F` is the pointer type of the function `name`.
    unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F, LoadError> {
        let library = if name.starts_with("rdma_") { &self.cm } else { &self.verbs };
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        match unsafe { library.get::<F>(name) } {
            Ok(function) => Ok(*function),
            Err(_) if name == "ibv_is_fork_initialized" => {
                let substitute: unsafe extern "C" fn() -> ibv_fork_status = fork_support_disabled;
                // SAFETY: the substitute has the type of the function that it stands for.
                Ok(unsafe { std::mem::transmute_copy(&substitute) })
            }
            Err(_) => Err(LoadError::Function(name)),
        }
    }
}

/// A library too old to ask the kernel about forks always needs `ibv_fork_init`.
extern "C" fn fork_support_disabled() -> ibv_fork_status {
    IBV_FORK_DISABLED
}

fn open(library: &'static str) -> Result<Library, LoadError> {
    // SAFETY: the initialisers of rdma-core's libraries have no preconditions.
    unsafe { Library::new(library) }.map_err(|error| {
        // The error itself says only that `dlopen` failed.
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        LoadError::Library { library, cause }
    })
}
