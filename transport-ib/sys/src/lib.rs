//! Bindings to libibverbs and librdmacm, opened at run time.
