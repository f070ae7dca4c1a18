"""What runs on the board. It is sent as source, so it imports only itself and the standard library.

Under ~/.local/share/packcall:

    releases/NAME/   A virtual environment. It never changes once it has its fingerprint file.
    current          A link to a release. It moves last, in one rename.
    previous         Where `current` pointed before. Sessions may still be running from there.
    pythons/NAME/    A Python that a deploy brought. It stays for as long as a release uses it.
    choices.json     The --python and --with of the last deploy that succeeded.
    credentials/     Files named after their content, so a new one never replaces one in use.
    lock             Held by whoever is changing any of these.

The unit names its release and its credentials in full. So putting its old text back undoes all.
"""
