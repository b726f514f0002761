//! A datatype's signature: the sequence of basic elements that it consists of, wherever they lie.

use std::rc::Rc;

use super::definition::{Signature, Type, Word};

impl Signature {
    pub(super) fn basic(word: Word, words: usize) -> Self {
        Self {
            word: Some(word),
            parts: Vec::new(),
            elements: 1,
            external_bytes: words * word.external_bytes(),
        }
    }

    /// Appends `count` of `datatype`. `None` means overflow.
    pub(super) fn push(&mut self, count: usize, datatype: &Rc<Type>) -> Option<()> {
        if count == 0 || datatype.size() == 0 {
            return Some(());
        }
        let inner = &datatype.signature;
        self.elements = inner
            .elements
            .checked_mul(count)?
            .checked_add(self.elements)?;
        let external_bytes = inner.external_bytes.checked_mul(count)?;
        self.external_bytes = self.external_bytes.checked_add(external_bytes)?;
        let (count, datatype) = match inner.parts.as_slice() {
            [(repeats, only)] => (count * repeats, only),
            _ => (count, datatype),
        };
        match self.parts.last_mut() {
            Some((so_far, last)) if Rc::ptr_eq(last, datatype) => *so_far += count,
            _ => self.parts.push((count, datatype.clone())),
        }
        Some(())
    }
}

impl Type {
    /// How many basic elements fill `bytes` of an array of this type, if they end with a whole one.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.convert(bytes, Self::size, |it| it.signature.elements)
    }

    /// The reverse of [`Self::elements_in`].
    pub fn bytes_of(&self, elements: usize) -> Option<usize> {
        self.convert(elements, |it| it.signature.elements, Self::size)
    }

    /// Measures with `to` the start of an array that is `amount` long by `from`.
    fn convert(
        &self,
        mut amount: usize,
        from: fn(&Self) -> usize,
        to: fn(&Self) -> usize,
    ) -> Option<usize> {
        let mut converted = 0_usize;
        let mut current = self;
        while amount > 0 {
            let whole = amount.checked_div(from(current))?;
            converted = converted.checked_add(whole.checked_mul(to(current))?)?;
            amount %= from(current);
            let mut parts = current.signature.parts.iter();
            while amount > 0 {
                let (count, part) = parts.next()?;
                if amount < count * from(part) {
                    current = part;
                    break;
                }
                amount -= count * from(part);
                converted = converted.checked_add(count * to(part))?;
            }
        }
        Some(converted)
    }

    /// The words of `count` of this type, as runs of one kind with their lengths in bytes.
    pub(super) fn words(&self, count: usize) -> impl Iterator<Item = (Word, usize)> {
        let mut stack = vec![(count, self)];
        std::iter::from_fn(move || {
            loop {
                let (count, datatype) = stack.pop()?;
                match (datatype.signature.word, datatype.signature.parts.as_slice()) {
                    (Some(word), _) => return Some((word, count * datatype.size())),
                    (None, parts) if count == 0 || parts.is_empty() => {}
                    (None, [(repeats, only)]) => stack.push((count * repeats, only)),
                    (None, parts) => {
                        stack.push((count - 1, datatype));
                        stack.extend(parts.iter().rev().map(|(count, part)| (*count, &**part)));
                    }
                }
            }
        })
    }
}
