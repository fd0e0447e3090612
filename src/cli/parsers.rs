//! Flag values that must not be repeated in an error.

use std::{ffi::OsStr, fmt::Display, marker::PhantomData, str::FromStr};

use clap::{Arg, Command, builder::TypedValueParser, error::ErrorKind};

/// Like clap's own parser, but silent about the value: it is a secret, or a URL that may hold one.
#[derive(Clone)]
pub struct Discreet<T>(PhantomData<T>);

pub fn discreet<T>() -> Discreet<T> {
    Discreet(PhantomData)
}

impl<T: FromStr<Err: Display> + Clone + Send + Sync + 'static> TypedValueParser for Discreet<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        flag: Option<&Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        value.to_string_lossy().parse().map_err(|why| {
            let flag = flag.and_then(Arg::get_long).unwrap_or_default();
            clap::Error::raw(ErrorKind::ValueValidation, format!("--{flag}: {why}\n"))
                .with_cmd(command)
        })
    }
}
