//! The InfiniBand and RoCE transport of verbline.
