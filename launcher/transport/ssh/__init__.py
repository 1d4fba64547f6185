"""Everything that needs asyncssh. It is imported when the first SSH node is used."""

import warnings

# asyncssh names ciphers that cryptography has deprecated, which is nothing that a user can mend.
warnings.filterwarnings("ignore", module=r"asyncssh(\.|$)")
