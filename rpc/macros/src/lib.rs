//! The service attribute of verbline.
