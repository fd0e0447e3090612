//! A parser for flags whose value is a secret, or a URL that may hold one.

use std::{ffi::OsStr, fmt::Display, marker::PhantomData, str::FromStr};

use clap::{Arg, Command, builder::TypedValueParser, error::ErrorKind};

/// Parses a flag's value with `FromStr`. Unlike clap's own parser, it does not add a refused value
/// to the error message, so `T`'s error must not quote it either.
#[derive(Clone)]
pub struct SecretParser<T>(PhantomData<T>);

/// Returns a [`SecretParser`], for use as a flag's `value_parser`.
pub fn secret_parser<T>() -> SecretParser<T> {
    SecretParser(PhantomData)
}

impl<T: FromStr<Err: Display> + Clone + Send + Sync + 'static> TypedValueParser
    for SecretParser<T>
{
    type Value = T;

    fn parse_ref(
        &self,
        command: &Command,
        flag: Option<&Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        value.to_string_lossy().parse().map_err(|error| {
            let flag = flag.and_then(Arg::get_long).unwrap_or_default();
            clap::Error::raw(ErrorKind::ValueValidation, format!("--{flag}: {error}\n"))
                .with_cmd(command)
        })
    }
}
